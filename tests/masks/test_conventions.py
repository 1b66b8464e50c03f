"""What each convention means, and that anything else is refused with a line that works."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.conversion import assert_follow, attend, causal, converted, masks_used
from support.families import FAMILIES, VOCABULARY, WIDTH, padded_ids
from torch import nn

import tidnorm
from tidnorm import MaskError

UNEVEN, FULL, SQUARE = (9, 5, 3), (6, 6, 6), (4, 2, 3, 1)


def build(forward, **modules):
    torch.manual_seed(0)
    model = type("Model", (nn.Module,), {"forward": forward})()
    norms = {name: nn.LayerNorm(WIDTH) for name in "ab"}
    for name, module in ({"embed": nn.Embedding(VOCABULARY, WIDTH)} | norms | modules).items():
        model.add_module(name, module)
    return model


def encode(m, ids, allowed):
    return m.b(attend(m.a(m.embed(ids)), allowed))


def taking(name, to_allowed):
    """A model whose second argument has this name. `to_allowed` makes it (batch, queries or 1, keys)."""
    scope = {"encode": encode, "to_allowed": to_allowed}
    return build(eval(f"lambda m, ids, {name}: encode(m, ids, to_allowed({name}))", scope))


def suggested(model, *args, **kwargs):
    """The function in the line that the error shows."""
    with pytest.raises(MaskError) as caught:
        model(*args, **kwargs)
    return eval(re.search(r"^    mask=(.*)", str(caught.value), re.MULTILINE)[1])


FORMS = {
    "true for real": (lambda real: real, lambda mask: mask[:, None]),
    "integers": (lambda real: real.long(), lambda mask: mask[:, None] > 0),
    "floats": (lambda real: real.float(), lambda mask: mask[:, None] > 0),
    "additive": (lambda real: real.float().log(), lambda mask: mask[:, None] == 0),
    "additive for heads": (lambda real: (~real[:, None, None]) * -1e4, lambda mask: mask[:, 0] == 0),
    "time first": (lambda real: real.T, lambda mask: mask.T[:, None]),
    "with the causal mask": (causal, lambda mask: mask),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_attention_mask_in_any_form(form):
    make, to_allowed = FORMS[form]
    model = converted(taking("attention_mask", to_allowed))
    for lengths in ((5, 5, 5), UNEVEN, SQUARE, (6,)):
        ids, real = padded_ids(lengths, filler=7)
        assert_follow(masks_used(model, ids, make(real)), real)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_another_mask_is_refused_with_a_line_that_works(form, by_keyword):
    make, to_allowed = FORMS[form]
    model, (ids, real) = converted(taking("mask", to_allowed)), padded_ids(UNEVEN)
    args, kwargs = ((ids,), {"mask": make(real)}) if by_keyword else ((ids, make(real)), {})
    tidnorm.set_mask(model, suggested(model, *args, **kwargs))
    assert_follow(masks_used(model, *args, **kwargs), real)


@pytest.mark.parametrize("name", ["mask", "pad_mask"])
@pytest.mark.parametrize("marks_padding", [False, True])
@pytest.mark.parametrize(("length", "filler"), [(9, None), (11, 0)], ids=["a full row", "visible padding"])
def test_the_line_is_the_right_way_up_whatever_the_name(name, marks_padding, length, filler):
    model = converted(taking(name, lambda mask: (mask ^ marks_padding)[:, None]))
    ids, real = padded_ids(UNEVEN, length=length)
    ids = ids if filler == 0 else torch.arange(ids.numel()).view_as(ids)
    assert suggested(model, ids, real ^ marks_padding)(ids, real ^ marks_padding).equal(real)


def test_a_square_first_batch_is_refused_with_a_line_that_works():
    ids, real = padded_ids(SQUARE)
    model = converted(taking("attention_mask", lambda mask: mask[:, None] > 0))
    assert suggested(model, ids, real.long())(ids, real.long()).equal(real)
    model = converted(build(lambda m, x, lengths: m.a(m.embed(x.mT)), embed=nn.Linear(5, WIDTH)))
    frames = torch.randn(4, 5, 4)
    assert suggested(model, frames, list(SQUARE))(frames, list(SQUARE)).equal(real)


@pytest.mark.parametrize("masked", [False, True])
def test_the_line_gives_each_side_of_a_translator_its_own_mask(masked):
    def forward(m, src, tgt, src_mask=None, tgt_mask=None):
        return m.encoder(m.embed(src)) + m.decoder(m.embed(tgt))

    sides = {"encoder": nn.Sequential(nn.LayerNorm(WIDTH)), "decoder": nn.LayerNorm(WIDTH)}
    model = converted(build(forward, **sides))
    (src, src_real), (tgt, tgt_real) = padded_ids(UNEVEN), padded_ids((2, 9, 4))
    args = (src, tgt, src_real[:, None], causal(tgt_real)) if masked else (src, tgt)
    tidnorm.set_mask(model, suggested(model, *args))
    assert_follow(masks_used(model, *args), {"encoder.0": src_real, "decoder": tgt_real}.__getitem__)


@pytest.mark.parametrize("name", ["padding_mask", "keep"])
def test_a_mask_is_refused_whatever_its_name_and_although_it_hides_nothing(name):
    ids, real = padded_ids(FULL)
    with pytest.raises(MaskError, match=f"cannot tell how to read {name} of Model"):
        converted(taking(name, lambda mask: ~mask[:, None]))(ids, ~real)


@dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda ids, mask: {"ids": ids, "mask": mask}, lambda batch: (batch["ids"], batch["mask"])),
        (lambda ids, mask: (ids, mask), lambda batch: batch),
        (Batch, lambda batch: (batch.ids, batch.mask)),
    ],
)
def test_a_mask_inside_a_batch(pack, unpack):
    model = converted(build(lambda m, batch: encode(m, unpack(batch)[0], unpack(batch)[1][:, None])))
    ids, real = padded_ids(UNEVEN)
    tidnorm.set_mask(model, suggested(model, pack(ids, real)))
    assert_follow(masks_used(model, pack(ids, real)), real)


def test_a_causal_mask_is_not_padding():
    model, ids = converted(taking("mask", lambda mask: mask)), padded_ids(FULL)[0]
    past = torch.ones(6, 6, dtype=torch.bool).tril()
    for mask in (past, past[None]):
        assert_follow(masks_used(model, ids, mask), None)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("first", [None, FULL])
def test_visible_padding_is_refused_with_a_line_that_works(first, left):
    model = converted(build(lambda m, ids: encode(m, ids, (ids != 1)[:, None])))
    ids, real = (tensor.flip(1) if left else tensor for tensor in padded_ids(UNEVEN, filler=1))
    if first:
        model(padded_ids(first)[0])
    tidnorm.set_mask(model, suggested(model, ids))
    assert_follow(masks_used(model, ids), real)


@pytest.mark.parametrize("filler", [0.0, torch.nan, -11.5])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_so_are_padded_frames(order, filler):
    model = converted(
        build(lambda m, x: m.a(m.embed(x.permute(order).nan_to_num())), embed=nn.Linear(5, WIDTH))
    )
    real = padded_ids(UNEVEN)[1]
    frames = torch.randn(*real.shape, 5).masked_fill(~real[..., None], filler).permute(order)
    tidnorm.set_mask(model, suggested(model, frames))
    assert_follow(masks_used(model, frames), real)


def test_look_alikes_are_not_padding():
    model, generator = converted(build(lambda m, ids: m.a(m.embed(ids)))), torch.Generator().manual_seed(0)
    for _ in range(300):
        ids = torch.randint(5, VOCABULARY, (4, 8), generator=generator)
        ids[:, 0], ids[:, -1] = 1, 2
        model(ids)
    model(torch.arange(8).expand(4, 8))
    assert model.a.last_moments.count == 32


def test_padding_that_first_comes_under_the_compiler_is_refused():
    torch.compiler.reset()
    model = torch.compile(
        converted(build(lambda m, ids: m.a(m.embed(ids)))), fullgraph=True, backend="aot_eager"
    )
    model(padded_ids((9, 9, 9))[0]).sum().backward()
    with pytest.raises(MaskError, match=r"mask=lambda ids, \*\*_: ids != 0"):
        model(padded_ids(UNEVEN)[0])


def test_padding_idx_and_what_it_does_not_account_for():
    model = converted(build(lambda m, ids: m.a(m.embed(ids)), embed=nn.Embedding(VOCABULARY, WIDTH, 1)))
    ids, real = padded_ids(UNEVEN, filler=1)
    assert_follow(masks_used(model, ids), real)
    assert tidnorm.describe(model).layers["a"].mask == "padding_idx of embed"
    with pytest.raises(MaskError, match="ids != 0"):
        model(padded_ids(UNEVEN)[0])


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
@pytest.mark.parametrize("pack", [torch.tensor, list, np.array, lambda n: torch.tensor(n)[:, None]])
def test_lengths_in_any_layout(order, pack):
    model = converted(build(lambda m, x, lengths: m.a(m.embed(x.permute(order))), embed=nn.Linear(5, WIDTH)))
    real = padded_ids(UNEVEN, length=11)[1]
    assert_follow(masks_used(model, torch.randn(3, 11, 5).permute(order), pack(UNEVEN)), real)


def test_lengths_of_a_spectrogram_with_one_channel():
    model = converted(build(lambda m, x, lengths: m.a(m.embed(x[:, 0].mT)), embed=nn.Linear(5, WIDTH)))
    assert_follow(masks_used(model, torch.randn(3, 1, 5, 9), list(UNEVEN)), padded_ids(UNEVEN)[1])


def test_lengths_that_are_not_the_tokens_own():
    ids, real = padded_ids(UNEVEN)
    with pytest.raises(MaskError, match="cannot tell how to read prefix_lengths"):
        converted(build(lambda m, ids, prefix_lengths: m.a(m.embed(ids))))(ids, real.sum(1))
    for tokens, lengths in ((ids.flip(1), real.sum(1)), (ids, 4 * real.sum(1))):
        with pytest.raises(MaskError, match="does not agree"):
            converted(build(lambda m, ids, lengths: m.a(m.embed(ids))))(tokens, lengths)


@pytest.mark.parametrize("left", [False, True])
def test_a_hugging_face_decoder_without_its_mask(left):
    ids, real = (tensor.flip(1) if left else tensor for tensor in padded_ids(UNEVEN))
    model = converted(FAMILIES["gpt2"].build())
    for labels in (None, ids, ids.masked_fill(~real, -100)):
        assert_follow(masks_used(model, ids, labels=labels), real)
    ids, real = padded_ids(UNEVEN, filler=9)
    assert_follow(masks_used(model, ids, labels=ids.masked_fill(~real, -100)), real)
    with pytest.raises(MaskError, match="input_ids != 9"):
        model(ids)


def test_labels_beside_embeddings():
    ids, real = padded_ids(UNEVEN)
    model, labels = converted(FAMILIES["gpt2"].build()), ids.masked_fill(~real, -100)
    assert_follow(masks_used(model, inputs_embeds=torch.randn(3, 9, WIDTH), labels=labels), real)


@pytest.mark.parametrize(("key", "place"), [("bos_token_id", 0), ("eos_token_id", -1)])
def test_a_pad_id_that_also_opens_or_ends_a_text_is_not_taken_for_padding(key, place):
    model, ids = FAMILIES["gpt2"].build(), padded_ids(FULL)[0]
    setattr(model.config, key, model.config.pad_token_id)
    ids[:, place] = model.config.pad_token_id
    assert_follow(masks_used(converted(model), ids), None)
    with pytest.raises(MaskError, match="input_ids != 0"):
        model(padded_ids(UNEVEN)[0])


def test_the_labels_of_a_masked_language_model_say_nothing_of_padding():
    ids = padded_ids(FULL)[0]
    labels = torch.where(torch.arange(6) == 2, ids, -100)
    assert_follow(masks_used(converted(FAMILIES["roberta"].build()), ids, labels=labels), None)


def test_a_mask_that_means_the_opposite_of_its_name_is_refused():
    ids, real = padded_ids(UNEVEN, length=10)
    model = converted(taking("attention_mask", lambda mask: ~mask[:, None]))
    with pytest.raises(MaskError, match="does not agree"):
        model(ids, ~real)
    # Without a filler in sight, only the gradient shows it.
    output = model(padded_ids((10, 10, 10))[0], ~real)
    with pytest.raises(MaskError, match="if it were inverted"):
        output[real].square().sum().backward()


def test_a_loss_on_every_row_is_no_fault():
    ids, real = padded_ids(UNEVEN)
    model = converted(taking("attention_mask", lambda mask: mask[:, None]))
    model(ids, real).sin().sum().backward()
    assert model.b.passes == 1


def test_a_model_entered_past_its_hooks_is_refused_unless_it_takes_images():
    ids, real = padded_ids(FULL)
    frames = converted(build(lambda m, x: m.a(m.embed(x)), embed=nn.Linear(5, WIDTH)))
    model = converted(build(lambda m, ids: m.a(m.embed(ids))))
    for call in (
        lambda: model.forward(ids),
        lambda: encode(model, ids, real[:, None]),
        lambda: frames.forward(torch.randn(3, 6, 5)),
    ):
        with pytest.raises(MaskError, match="a ran outside a call of Model"):
            call()
    images = converted(build(lambda m, x: m.a(m.embed(x).flatten(2).mT), embed=nn.Conv2d(3, WIDTH, 2, 2)))
    images.forward(torch.randn(3, 3, 4, 4))
    assert images.a.last_moments.count == 12


def test_one_function_serves_all_three_verbs():
    batches = [padded_ids(UNEVEN, seed=seed) for seed in range(8)]
    model = taking("mask", lambda mask: mask[:, None])
    verbs = [
        lambda **mask: tidnorm.distill(model, batches, steps=2, tolerance=9, progress=False, **mask),
        lambda **mask: tidnorm.diagnose(model, batches, **mask),
    ]
    for verb in verbs:
        function = suggested(verb)
        assert verb(mask=function) is not None
    assert_follow(masks_used(converted(model, mask=function), *batches[0]), batches[0][1])


@pytest.mark.parametrize("kind", ["jagged", "strided", "with holes"])
def test_nested_tensors(kind):
    torch.manual_seed(0)
    padded, lengths = torch.randn(2, 9, WIDTH), torch.tensor([4, 9])
    parts = [padded[0, :4], padded[1]]
    if kind == "with holes":
        x = torch.nested.narrow(padded, 1, torch.tensor([0, 0]), lengths, layout=torch.jagged)
    else:
        x = torch.nested.as_nested_tensor(parts, layout=getattr(torch, kind))
    model = converted(nn.Sequential(nn.LayerNorm(WIDTH)))
    y, rows = model(x), torch.cat(parts).double()
    expected = (rows - rows.mean(0)) / (rows.var(0, correction=0) + 1e-5).sqrt()
    torch.testing.assert_close(torch.cat(y.unbind()).double(), expected, atol=1e-5, rtol=0)
    assert model[0].last_moments.count == 13
    assert (x + model.eval()(x)).is_nested
