"""Padding changes nothing for real tokens, in every family."""

import pytest
import torch
from support.conversion import assert_same, layers_of, outcome, train
from support.families import (
    BART,
    CAUSAL,
    DECODER,
    ENCODER,
    FAMILIES,
    SEQ2SEQ,
    T5,
    VOCABULARY,
    WIDTH,
    Family,
    hugging_face,
)

import tidnorm
from tidnorm.layers.recognise import find_norms

_WITHOUT_FFN = {key: value for key, value in ENCODER.items() if key != "intermediate_size"}
_MOE = {"num_local_experts": 2, "num_experts_per_tok": 1}
OTHERS = {
    "electra": Family(hugging_face("electra", **ENCODER, embedding_size=8), "text"),
    "deberta-v2": Family(hugging_face("deberta-v2", **ENCODER), "text"),
    "mpnet": Family(hugging_face("mpnet", **ENCODER), "text"),
    "modernbert": Family(hugging_face("modernbert", "AutoModelForMaskedLM", **ENCODER), "text"),
    "xlnet": Family(
        hugging_face("xlnet", vocab_size=VOCABULARY, d_model=WIDTH, n_layer=2, n_head=2, d_inner=32), "text"
    ),
    "xlm": Family(hugging_face("xlm", vocab_size=VOCABULARY, emb_dim=WIDTH, n_layers=2, n_heads=2), "text"),
    "gpt_neox": Family(hugging_face("gpt_neox", CAUSAL, **ENCODER), "text"),
    "bloom": Family(hugging_face("bloom", CAUSAL, **_WITHOUT_FFN), "text"),
    "falcon": Family(hugging_face("falcon", CAUSAL, **_WITHOUT_FFN), "text"),
    "phi": Family(hugging_face("phi", CAUSAL, **ENCODER, qk_layernorm=True), "text"),
    "gemma3_text": Family(hugging_face("gemma3_text", CAUSAL, **DECODER), "text"),
    "olmo": Family(hugging_face("olmo", CAUSAL, **DECODER), "text"),
    "olmo2": Family(hugging_face("olmo2", CAUSAL, **DECODER), "text"),
    "cohere": Family(hugging_face("cohere", CAUSAL, **DECODER), "text"),
    "mixtral": Family(hugging_face("mixtral", CAUSAL, **DECODER, **_MOE), "text"),
    "mt5": Family(hugging_face("mt5", SEQ2SEQ, **T5), "pair"),
    "pegasus": Family(hugging_face("pegasus", SEQ2SEQ, **BART), "pair"),
    "mbart": Family(hugging_face("mbart", SEQ2SEQ, **BART), "pair"),
    "m2m_100": Family(hugging_face("m2m_100", SEQ2SEQ, **BART), "pair"),
}
EVERY = FAMILIES | OTHERS


def cases(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in sorted(names)]


@pytest.mark.parametrize("name", cases(EVERY, quick=[*FAMILIES, "deberta-v2", "gemma3_text"]))
def test_padding_changes_no_real_output_or_gradient(name):
    family = EVERY[name]
    model = tidnorm.convert(family.build(), total_steps=100)
    assert not find_norms(model)
    train(model, family, steps=1)
    assert all(layer.passes == 1 for layer in layers_of(model).values())
    plain = outcome(model, family, family.batch(seed=5))
    assert_same(outcome(model, family, family.batch(seed=5, length=10, filler=9)), plain)


@pytest.mark.parametrize(
    "name",
    cases(
        EVERY.keys() - {"vit", "hand_written", "own_norm"},
        quick=["t5", "qwen3", "gemma3_text", "opt", "xlnet", "torch_sequence_first"],
    ),
)
@pytest.mark.parametrize("lengths", [(4, 2, 3, 1), (2, 1, 1, 2, 2)], ids=["batch=time", "time=heads"])
def test_a_first_batch_whose_sizes_coincide(name, lengths):
    family = EVERY[name]
    model = tidnorm.convert(family.build(), "bn")
    distinct = outcome(model, family, family.batch(lengths, length=9, filler=9))
    assert_same(outcome(model, family, family.batch(lengths)), distinct, 1e-3)


def test_the_check_can_fail():
    family = FAMILIES["bert"]
    model = tidnorm.convert(family.build(), "bn", mask=lambda **batch: None)
    with pytest.raises(AssertionError):
        assert_same(outcome(model, family, family.batch(length=10)), outcome(model, family, family.batch()))


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bart"])
def test_cached_generation_equals_uncached(name):
    family = FAMILIES[name]
    model = train(tidnorm.convert(family.build(), total_steps=2), family, steps=3).eval()
    batch = family.batch((4, 4))
    settings = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    cached, uncached = (
        model.generate(
            batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=cache, **settings
        )
        for cache in (True, False)
    )
    torch.testing.assert_close(cached.logits, uncached.logits, rtol=1e-4, atol=1e-4)
