"""Models of other libraries, converted by tidnorm or not at all."""

import pytest
import torch
from support.families import FAMILIES

import tidnorm
from tidnorm.layers import batch_statistics

CAUSAL = {"gpt2", "llama", "gemma", "qwen3", "opt", "t5", "bart", "torch_translator"}
QUICK = {"bert", "gpt2", "t5", "torch_sequence_first"}
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]


def draw(family, count=4):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(6, 20, (count, 24), generator=generator).tolist()
    return [family.batch(tuple(row), seed=seed) for seed, row in enumerate(lengths)]


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_model_has_its_true_gap_and_leaks_only_if_causal(name):
    family = FAMILIES[name]
    model, batches = tidnorm.convert(family.build(), "bn"), draw(family)
    tidnorm.recalibrate(model, batches)
    diagnosis = tidnorm.diagnose(model, batches)

    def compared(batch):
        output = model(**batch)
        rows = family.real_output(output, batch)
        return rows - rows.mean(-1, keepdim=True) if hasattr(output, "logits") else rows

    with batch_statistics(model):
        trained = torch.cat([compared(batch) for batch in batches])
    model.eval()
    evaluated = torch.cat([compared(batch).detach() for batch in batches])
    assert diagnosis.gap == pytest.approx(float((trained - evaluated).norm() / trained.norm()), rel=1e-3)
    assert ("leak" in diagnosis.causes) == (name in CAUSAL), diagnosis.findings
    assert not {"padding", "stale", "shift", "order"} & set(diagnosis.causes), diagnosis.findings


@pytest.mark.parametrize("name", NAMES)
def test_conditioning_of_the_original_ignores_what_the_padding_holds(name):
    family = FAMILIES[name]
    model, lengths = family.build(), (19, 12, 9, 15, 8)
    plain, other = (tidnorm.diagnose(model, [family.batch(lengths, filler=filler)]) for filler in (0, 7))
    assert plain.conditioning and plain.gap == 0
    for layer, numbers in plain.conditioning.items():
        assert other.conditioning[layer].c_max == pytest.approx(numbers.c_max, rel=1e-4), layer


@pytest.mark.parametrize("name", ["gpt2", "roberta"])
def test_causality_is_recognised_before_any_training(name):
    family = FAMILIES[name]
    diagnosis = tidnorm.diagnose(tidnorm.convert(family.build(), "bn"), draw(family, 2))
    assert ("leak" in diagnosis.causes) == (name in CAUSAL)


def test_a_mask_function_given_to_convert_is_followed():
    family = FAMILIES["hand_written"]
    found, given = (tidnorm.convert(family.build(), "bn") for _ in range(2))
    tidnorm.set_mask(given, lambda ids, attention_mask: attention_mask & (ids % 2 == 0))
    batch = family.batch((19, 12, 9))
    x = given.embedding(batch["ids"])[batch["attention_mask"] & (batch["ids"] % 2 == 0)].detach()
    tids = [tidnorm.diagnose(m, [batch]).layers["blocks.0.norm1"].mean_tid for m in (found, given)]
    assert (
        tids[1] == pytest.approx(float(x.mean(0).norm()) / x.shape[1] ** 0.5, rel=1e-3) and tids[0] != tids[1]
    )
