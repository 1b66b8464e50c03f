"""Padding that no argument shows as a mask is followed, or is an error."""

import copy

import pytest
import torch
from support.conversion import (
    assert_follow,
    assert_same,
    attend,
    causal,
    converted,
    loss_of,
    masks_used,
    state_of,
)
from support.families import FAMILIES, VOCABULARY, WIDTH, padded_ids
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tidnorm
from tidnorm import MaskError

UNEVEN, FULL = (9, 5, 3), (6, 6, 6)
FIRST = pytest.mark.parametrize("first", [UNEVEN, FULL, (4, 2, 3, 1), (5,)], ids=str)


def model_with(forward, **modules):
    torch.manual_seed(0)
    model = type("Model", (nn.Module,), {"forward": forward})()
    norms = {name: nn.LayerNorm(WIDTH) for name in "abcd"}
    for name, module in ({"embed": nn.Embedding(VOCABULARY, WIDTH)} | norms | modules).items():
        model.add_module(name, module)
    return converted(model)


def encode(m, tokens, allowed):
    return m.b(attend(m.a(m.embed(tokens)), allowed))


def past(ids):
    return causal(torch.ones_like(ids, dtype=torch.bool))


def up_to(lengths, tokens):
    return torch.arange(tokens.shape[1]) < lengths[:, None]


INLINE = {
    "unequal": lambda m, ids: encode(m, ids, (ids != 1)[:, None]),
    "causal": lambda m, ids: encode(m, ids, causal(~ids.eq(1))),
    "counted": lambda m, ids: encode(m, ids, up_to((ids > 1).sum(1), ids)[:, None]),
    "pooled without the mask": lambda m, ids: encode(m, ids, (ids != 1)[:, None]).mean(1),
    "only pooled with it": lambda m, ids: (m.a(m.embed(ids)) * (ids != 1)[..., None]).sum(1),
}


@FIRST
@pytest.mark.parametrize("name", INLINE)
def test_a_pad_id_that_is_only_used_inline(name, first):
    model = model_with(INLINE[name])
    for lengths in (first, UNEVEN):
        ids, real = padded_ids(lengths, filler=1)
        assert_follow(masks_used(model, ids), real)
    assert tidnorm.describe(model).layers["a"].mask == "ids of Model, where not 1"


@FIRST
def test_zero_frames_with_time_first(first):
    def forward(m, x):
        real = x.abs().sum(-1) > 0
        return m.b(attend(m.a(m.embed(x)).transpose(0, 1), real.T[:, None]))

    model = model_with(forward, embed=nn.Linear(5, WIDTH))
    for lengths in (first, UNEVEN):
        real = padded_ids(lengths)[1]
        masks = masks_used(model, torch.randn(*real.T.shape, 5) * real.T[..., None])
        assert_follow(masks, {"a": real.T, "b": real}.get)


def within_documents(m, ids):
    document = (ids == 2).cumsum(1) - (ids == 2).long()
    return encode(m, ids, (document[:, None] == document[..., None]) & past(ids))


@pytest.mark.parametrize(
    "forward", [within_documents, lambda m, ids: encode(m, ids, past(ids)) * (ids == 2)[..., None]]
)
def test_other_special_ids_are_not_padding(forward):
    ids = padded_ids(FULL)[0]
    ids[0, 2] = ids[1, 5] = 2
    assert_follow(masks_used(model_with(forward), ids), None)


def translate(m, src, tgt, source, allowed):
    memory = encode(m, src, source[:, None])
    return m.d(attend(attend(m.c(m.embed(tgt)), allowed), source[:, None], memory))


def by_ids(m, src, tgt):
    return translate(m, src, tgt, src != 0, causal(tgt != 0))


def by_the_sources_ids(m, src, tgt):
    return translate(m, src, tgt, src != 0, past(tgt))


def by_lengths(m, src, tgt, src_len, tgt_len):
    return translate(m, src, tgt, up_to(src_len, src), causal(up_to(tgt_len, tgt)))


class Decoder(nn.Module):
    """Nothing in its arguments' names ties `src_mask` to `e`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, e, src_mask, tgt_mask):
        return self.second(attend(attend(self.first(x), tgt_mask), src_mask, e))


def through_a_decoder(m, src, tgt, tgt_mask=None):
    source = (src != 0)[:, None]
    allowed = past(tgt) if tgt_mask is None else tgt_mask
    return m.d(m.decoder(m.embed(tgt), encode(m, src, source), source, allowed))


@FIRST
@pytest.mark.parametrize("longer", [0, 1])
@pytest.mark.parametrize("forward", [by_ids, by_the_sources_ids, by_lengths, through_a_decoder])
def test_each_side_of_a_translator(forward, longer, first):
    model = model_with(forward, decoder=Decoder())
    for lengths in (first, UNEVEN):
        src, source = padded_ids(lengths)
        tgt, target = padded_ids([length + longer for length in reversed(lengths)], seed=1)
        counts = (source.sum(1), target.sum(1)) if forward is by_lengths else ()
        masks = masks_used(model, src, tgt, *counts)
        assert_follow(masks, (dict.fromkeys(masks, target) | {"a": source, "b": source}).get)


@FIRST
def test_a_causal_decoder_is_not_given_a_source_mask_of_its_size(first):
    model = converted(Decoder())
    for lengths in (first, UNEVEN):
        source, target = padded_ids(lengths)[1], padded_ids(lengths[::-1])[1]
        x, e = torch.randn(2, *source.shape, WIDTH)
        assert_follow(masks_used(model, x, e, source[:, None], causal(target)), target)


@FIRST
def test_lengths(first):
    model = model_with(lambda m, ids, lengths: encode(m, ids, up_to(lengths, ids)[:, None]))
    for lengths, extra in ((first, 0), (UNEVEN, 2)):
        ids, real = padded_ids(lengths, length=max(lengths) + extra, filler=7)
        assert_follow(masks_used(model, ids, torch.tensor(lengths)), real)


def test_the_length_of_a_prefix_is_not_padding():
    model = model_with(lambda m, ids, lengths: encode(m, ids, past(ids) | up_to(lengths, ids)[:, None]))
    ids, lengths = padded_ids(FULL)[0], torch.tensor([2, 4, 3])
    with pytest.raises(MaskError, match=r"cannot read its padding from lengths of Model.*mask=function"):
        model(ids, lengths)
    tidnorm.set_mask(model, lambda ids, lengths: None)
    assert_follow(masks_used(model, ids, lengths), None)


@FIRST
@pytest.mark.parametrize("is_causal", [True, False])
def test_ignored_labels_end_a_causal_sequence_only(is_causal, first):
    def forward(m, idx, targets):
        x = encode(m, idx, past(idx) | (not is_causal))
        return F.cross_entropy((x @ m.embed.weight.T).mT, targets, ignore_index=-1)

    model = model_with(forward)
    for lengths in (first, UNEVEN):
        real = padded_ids(lengths)[1]
        ids = padded_ids([max(lengths)] * len(lengths))[0]
        targets = ids.masked_fill(~real, -1)
        targets[:, 0] = torch.where(real[:, 1], -1, targets[:, 0])  # A prompt is real without a label.
        assert_follow(masks_used(model, ids, targets), real if is_causal else None)


def test_a_hugging_face_decoder_with_labels_and_no_mask():
    ids, real = padded_ids(UNEVEN)
    model = converted(FAMILIES["gpt2"].build())
    assert_follow(masks_used(model, ids, labels=ids.masked_fill(~real, -100)), real)


@pytest.mark.parametrize("first", [None, FULL])
@pytest.mark.parametrize(
    ("forward", "given"),
    [
        (lambda m, tgt: encode(m, tgt, past(tgt)), lambda ids: ()),
        (lambda m, tgt, mask: encode(m, tgt, mask), lambda ids: (past(ids)[0],)),
        (lambda m, tgt, mask: encode(m, tgt, mask), lambda ids: (past(ids),)),
    ],
    ids=["no mask", "causal mask", "causal mask for each sequence"],
)
def test_padding_that_nothing_marks_is_an_error(forward, given, first):
    model, ids = model_with(forward), padded_ids(UNEVEN)[0]
    if first:
        model(full := padded_ids(first)[0], *given(full))
    with pytest.raises(MaskError, match="no mask, although tgt of Model is padded with 0"):
        model(ids, *given(ids))


def test_frames_padded_with_nan_are_an_error():
    model = model_with(lambda m, x: m.a(m.embed(x.nan_to_num())), embed=nn.Linear(5, WIDTH))
    real = padded_ids(UNEVEN)[1]
    with pytest.raises(MaskError, match="is padded with nan"):
        model(torch.randn(*real.shape, 5).masked_fill(~real[..., None], torch.nan))


def test_a_model_entered_past_its_hooks_is_an_error():
    ids, real = padded_ids(FULL)
    frames = model_with(lambda m, x: m.a(m.embed(x)), embed=nn.Linear(5, WIDTH))
    model = model_with(INLINE["unequal"])
    for call in (
        lambda: model.forward(ids),
        lambda: encode(model, ids, real[:, None]),
        lambda: frames.forward(torch.randn(3, 6, 5)),
    ):
        with pytest.raises(MaskError, match="a ran outside a call of Model"):
            call()


def test_an_image_model_may_be_entered_past_its_hooks():
    model = model_with(lambda m, x: m.a(m.embed(x).flatten(2).mT), embed=nn.Conv2d(3, WIDTH, 2, 2))
    model.forward(torch.randn(3, 3, 4, 4))
    assert model.a.last_moments.count == 12


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda ids: checkpoint(model, ids, use_reentrant=False),
        lambda model: torch.compile(model, fullgraph=True, backend="eager"),
    ],
    ids=["checkpointed", "compiled"],
)
def test_an_inline_mask_from_the_first_step(wrap):
    torch.compiler.reset()
    model, ids = model_with(INLINE["unequal"]), padded_ids(UNEVEN, filler=1)[0]
    twin = copy.deepcopy(model)
    tidnorm.set_mask(twin, lambda ids: ids != 1)
    for run in (wrap(model), twin):
        loss_of(run(ids)).backward()
    assert_same(state_of(model), state_of(twin))
