import pytest
import torch
from support.toy_tasks import random_model, toy_batch
from torch.testing import assert_close

from tidnorm.experiments.decoding import beam_search
from tidnorm.experiments.transformer import Cache
from tidnorm.experiments.vocabulary import END


@pytest.fixture(params=["post", "pre"])
def model(request):
    model, _ = random_model("translate", norm="bn", norm_scope="everywhere", placement=request.param)
    model.head = torch.nn.Linear(32, 7).double()  # A random head that is tied only repeats its input.
    with torch.no_grad():
        # With every token about as likely, some sentences end by themselves and others at their limit.
        model.head.bias -= model(**source_and_target()).mean((0, 1))
        yield model


def source_and_target():
    batch = toy_batch("translate")
    del batch["labels"]
    return batch


def uncached_log_p(model, source, written):
    """The next token's log-probabilities, from one whole forward pass over one unpadded pair."""
    target = torch.tensor([[END, *written]])
    logits = model(source[None], source[None] >= 0, target, target >= 0)
    return logits[0, -1].log_softmax(-1).tolist()


def greedy(model, source, limit):
    written = []
    while len(written) < limit:
        log_p = uncached_log_p(model, source, written)
        if (token := max(range(END, len(log_p)), key=log_p.__getitem__)) == END:
            break
        written.append(token)
    return written


def plain_beam_search(model, source, limit, width):
    beam = [([], 0.0)]
    for _ in range(limit):
        candidates = []
        for written, total in beam:
            if END in written:
                candidates.append((written, total))
                continue
            log_p = uncached_log_p(model, source, written)
            candidates += [([*written, token], total + log_p[token]) for token in range(END, len(log_p))]
        beam = sorted(candidates, key=lambda candidate: -candidate[1] / len(candidate[0]))[:width]
    return [token for token in beam[0][0] if token != END]


def search(model, width):
    """The batched search's results, and each sentence with its limit."""
    batch = toy_batch("translate")
    tokens, mask, limits = batch["tokens"], batch["mask"], torch.tensor([9, 2, 7, 4, 9, 5])
    memory = {"memory": model.encode(tokens, mask), "memory_mask": mask}
    found = beam_search(model, torch.full((6, 1), END), limits, width, **memory)
    return found, [(row[real], int(limit)) for row, real, limit in zip(tokens, mask, limits, strict=True)]


def test_a_beam_of_one_is_greedy_decoding(model):
    found, sentences = search(model, 1)
    assert found == [greedy(model, *sentence) for sentence in sentences]
    assert len({tuple(written) for written in found}) > 2


def test_the_batched_cached_search_equals_a_plain_uncached_one(model):
    found, sentences = search(model, 3)
    assert found == [plain_beam_search(model, *sentence, 3) for sentence in sentences]
    assert found != search(model, 1)[0]


def test_cached_logits_equal_uncached_ones_after_a_prefix(model):
    batch = source_and_target()
    memory = {"memory": model.encode(batch["tokens"], batch["mask"]), "memory_mask": batch["mask"]}
    cache, pieces = Cache(), batch["target"].tensor_split(list(range(3, batch["target"].shape[1])), dim=1)
    cached = torch.stack([model.next_logits(piece, cache, **memory) for piece in pieces], dim=1)
    assert_close(cached, model(**batch)[:, 2:])
