"""The right mask, or an error; never a wrong one."""

from dataclasses import dataclass

import pytest
import torch
from support.conversion import assert_follow, attend, causal, converted, layers_of, masks_used
from support.families import (
    BART,
    CLASSIFIER,
    ENCODER,
    FAMILIES,
    VOCABULARY,
    WIDTH,
    Block,
    HandWritten,
    hugging_face,
    padded_ids,
    real_tokens,
)
from torch import nn

import tidnorm
from tidnorm import MaskError, TidnormError

UNEVEN, SQUARE = (7, 5, 3), (4, 2, 3, 1)
SHAPES = pytest.mark.parametrize("lengths", [UNEVEN, SQUARE], ids=["uneven", "square"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_argument(name, to_allowed):
    """A model whose second argument has this name. `to_allowed` makes it (batch, queries or 1, keys)."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)
            self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

        def run(self, ids, mask):
            return self.second(attend(self.first(self.embedding(ids)), to_allowed(mask)))

    Model.forward = eval(f"lambda self, ids, {name}: self.run(ids, {name})")
    return Model()


FORMS = {
    "true for real": (lambda real: real, lambda mask: mask[:, None]),
    "true for padding": (lambda real: ~real, lambda mask: ~mask[:, None]),
    "integers": (lambda real: real.long(), lambda mask: mask[:, None] > 0),
    "floats": (lambda real: real.float(), lambda mask: mask[:, None] > 0),
    "additive": (lambda real: real.float().log(), lambda mask: mask[:, None] == 0),
    "additive for heads": (lambda real: (~real[:, None, None]) * -1e4, lambda mask: mask[:, 0] == 0),
    "time first": (lambda real: real.T, lambda mask: mask.T[:, None]),
    "in a causal model": (lambda real: real, causal),
    "with the causal mask": (causal, lambda mask: mask),
    "hiding pairs": (lambda real: ~(real[:, None] & real[:, :, None])[:, None], lambda mask: ~mask[:, 0]),
}


@SHAPES
@pytest.mark.parametrize("name", ["mask", "attention_mask", "padding_mask"])
@pytest.mark.parametrize("form", FORMS)
def test_a_mask_is_read_by_what_it_does(form, name, lengths):
    encode, to_allowed = FORMS[form]
    ids, real = padded_ids(lengths)
    assert_follow(masks_used(converted(with_argument(name, to_allowed)), ids, encode(real)), real)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("first", [(5, 5, 5), (4, 4, 4, 4), (6,)], ids=["full", "square", "single"])
def test_a_first_batch_without_padding_teaches_nothing_wrong(form, first):
    encode, to_allowed = FORMS[form]
    model = converted(with_argument("mask", to_allowed))
    for lengths in (first, SQUARE, UNEVEN):
        ids, real = padded_ids(lengths)
        assert_follow(masks_used(model, ids, encode(real)), real)


@pytest.mark.parametrize("form", ["true for real", "true for padding"])
def test_left_padding_and_an_argument_of_any_name(form):
    encode, to_allowed = FORMS[form]
    ids, real = padded_ids(UNEVEN, length=9)
    real = real.flip(1)
    assert_follow(masks_used(converted(with_argument("m", to_allowed)), ids, m=encode(real)), real)


@SHAPES
def test_a_causal_mask_is_not_padding(lengths):
    ids, _ = padded_ids([max(lengths)] * len(lengths))
    past = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
    assert_follow(masks_used(converted(with_argument("mask", lambda mask: mask)), ids, past), None)


def test_a_mask_that_cannot_be_understood_is_an_error():
    ids, _ = padded_ids(UNEVEN)
    model = converted(with_argument("mask", lambda mask: torch.ones_like(mask)[:, None]))
    with pytest.raises(MaskError, match=r"first got input \(3, 7, 16\) but cannot tell which values of mask"):
        model(ids, torch.arange(21).reshape(3, 7) % 2 == 0)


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
    model = with_argument("mask", lambda mask: mask[:, None])
    type(model).forward = lambda self, batch: self.run(*unpack(batch))
    ids, real = padded_ids(UNEVEN)
    assert_follow(masks_used(converted(model), pack(ids, real)), real)


class SequenceFirst(HandWritten):
    def forward(self, ids, mask):
        x = self.blocks[0](self.embedding(ids), mask)
        return self.norm(x.transpose(0, 1).contiguous())


@SHAPES
@pytest.mark.parametrize("supplied", [None, lambda ids, mask: mask])
def test_a_norm_that_sees_time_first(lengths, supplied):
    ids, real = padded_ids(lengths)
    masks = masks_used(converted(SequenceFirst(), mask=supplied), ids, real)
    assert_follow(masks, lambda name: real.T if name == "norm" else real)


class OwnMask(HandWritten):
    def __init__(self, padding_idx=None, early=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx)
        self.early = nn.LayerNorm(WIDTH) if early else nn.Identity()

    def forward(self, ids):
        x = self.early(self.embedding(ids))
        for block in self.blocks:
            x = block(x, ids != 0)
        return self.norm(x)


@SHAPES
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0, "early": True}])
def test_a_mask_that_the_model_makes_itself(lengths, options):
    ids, real = padded_ids(lengths)
    model = converted(OwnMask(**options))
    for _ in range(2):
        assert_follow(masks_used(model, ids), real)


def test_padded_ids_without_any_mask_are_an_error():
    model = converted(nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)))
    with pytest.raises(MaskError, match="no mask, although input of Sequential is padded with 0"):
        model(padded_ids(UNEVEN)[0])
    assert_follow(masks_used(model, padded_ids((7, 7, 7))[0]), None)


def test_a_norm_that_runs_before_the_model_makes_its_mask():
    ids, real = padded_ids((7, 6, 7))
    assert_follow(masks_used(converted(OwnMask(early=True)), ids), real)

    class Obscure(OwnMask):
        def forward(self, ids):
            return self.blocks[0](
                self.early(self.embedding(ids)), torch.isin(ids, torch.arange(1, VOCABULARY))
            )

    model = converted(Obscure(early=True))
    for _ in range(2):
        with pytest.raises(MaskError, match="early runs before the model shows its mask"):
            model(ids)
    assert_follow(masks_used(converted(Obscure(early=True), mask=lambda ids: ids != 0), ids), real)


class Translator(nn.Module):
    """All its norms sit beside both masks."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.a, self.b, self.c, self.d = (nn.LayerNorm(WIDTH) for _ in range(4))

    def forward(self, src, tgt, src_mask, tgt_mask=None):
        target = self.c(self.embedding(tgt))
        memory = self.b(attend(self.a(self.embedding(src)), src_mask[:, None]))
        if tgt_mask is not None:
            target = attend(target, tgt_mask[:, None])
        return self.d(attend(target, src_mask[:, None], memory))


@pytest.mark.parametrize("target_lengths", [(2, 7, 4), (2, 5, 4)], ids=["equal", "unequal"])
@pytest.mark.parametrize("masked", [True, False])
def test_each_side_of_a_translator_follows_its_own_mask(target_lengths, masked):
    (src, src_real), (tgt, tgt_real) = padded_ids(UNEVEN), padded_ids(target_lengths, seed=1)
    tgt_real = tgt_real if masked else None
    masks = masks_used(converted(Translator()), src, tgt, src_real, tgt_real)
    assert_follow(masks, lambda name: src_real if name in "ab" else tgt_real)


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("target_lengths", [(2, 7, 4), (2, 5, 4)], ids=["equal", "unequal"])
def test_a_decoder_is_never_given_the_encoders_mask(name, target_lengths):
    (ids, real), (target, target_real) = padded_ids(UNEVEN), padded_ids(target_lengths, seed=1)
    model = converted(FAMILIES[name].build())
    for decoder, expected in [
        ({"decoder_input_ids": target}, None),
        ({"labels": target.masked_fill(~target_real, -100)}, target_real),
        ({"decoder_input_ids": target, "decoder_attention_mask": target_real}, target_real),
    ]:
        masks = masks_used(model, ids, real.long(), **decoder)
        assert_follow(masks, lambda name, expected=expected: expected if "decoder" in name else real)


def test_a_decoder_that_reads_the_encoders_input_follows_its_mask():
    ids, real = padded_ids(UNEVEN)
    ids[torch.arange(3), torch.tensor(UNEVEN) - 1] = BART["eos_token_id"]
    assert_follow(masks_used(converted(hugging_face("bart", CLASSIFIER, **BART)()), ids, real.long()), real)


@pytest.mark.parametrize("length", [5, 7], ids=["as many patches as tokens", "fewer patches"])
def test_an_image_tower_is_not_given_the_texts_mask(length):
    vision = {key: ENCODER[key] for key in ("hidden_size", "num_attention_heads", "intermediate_size")}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    model = converted(hugging_face("clip", text_config=ENCODER, vision_config=vision)())
    ids, real = padded_ids((length, 4, 2))
    masks = masks_used(model, input_ids=ids, attention_mask=real.long(), pixel_values=torch.randn(3, 3, 8, 8))
    assert_follow(masks, lambda name: real if "text" in name else None)


def test_chunked_feed_forward_is_an_error():
    model = converted(hugging_face("bert", **ENCODER, chunk_size_feed_forward=2)())
    ids, real = padded_ids((8, 5, 3))
    with pytest.raises(
        MaskError, match=r"layer.0.output.LayerNorm got input \(3, 2, 16\) but .* is \(3, 8\)"
    ):
        model(ids, real.long())
    with pytest.raises(TidnormError, match=r"layer.0.output.LayerNorm is a shared norm"):
        model(ids)


def test_a_pooled_norm_counts_each_sequence_that_has_a_token():
    class Pooling(HandWritten):
        def forward(self, ids, mask):
            return self.norm(self.blocks[0](self.embedding(ids), mask)[:, 0])

    ids, real = padded_ids((7, 0, 3))
    assert masks_used(converted(Pooling()), ids, real)["norm"].tolist() == [True, False, True]


def test_norms_on_gathered_tokens_and_on_the_first_token():
    class Gathering(HandWritten):
        def forward(self, ids, mask):
            x = self.embedding(ids)
            return self.norm(x[mask]), self.blocks[0].norm1(attend(x, mask[:, None])[:, :1])

    model = converted(Gathering())
    for lengths in [(5, 5, 5), UNEVEN, (2, 6)]:
        assert_follow(masks_used(model, *padded_ids(lengths)), None)


def test_a_token_added_in_front_is_an_error_unless_a_block_shows_its_mask():
    class Prefixed(HandWritten):
        def forward(self, ids, mask):
            x = self.embedding(nn.functional.pad(ids, (1, 0), value=1))
            return self.norm(
                self.blocks[0](x, nn.functional.pad(mask, (1, 0), value=True)) if self.blocks else x
            )

    ids, real = padded_ids(UNEVEN)
    assert_follow(masks_used(converted(Prefixed()), ids, real), real_tokens((8, 6, 4)))
    bare = Prefixed()
    bare.blocks = None
    with pytest.raises(MaskError, match=r"norm got input \(3, 8, 16\) but mask of Prefixed is \(3, 7\)"):
        converted(bare)(ids, real)


def test_calling_forward_directly_is_an_error():
    with pytest.raises(MaskError, match="norm ran outside a call of HandWritten"):
        converted(HandWritten()).forward(*padded_ids(UNEVEN))


def test_supplied_masks_by_name():
    (src, src_real), (tgt, tgt_real) = padded_ids(UNEVEN), padded_ids((2, 7, 4))
    model = converted(Translator(), mask=lambda src, tgt, _: {"[cd]": tgt != 0, "a": None})
    expected = {"a": None, "b": src_real, "c": tgt_real, "d": tgt_real}
    assert_follow(masks_used(model, src, tgt, src_real), expected.get)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ids, mask: mask.float(), "returned torch.float32"),
        (lambda ids, mask: [1], "returned list"),
        (lambda ids, mask: mask[:, :2], r"supplied mask is \(3, 2\)"),
    ],
)
def test_a_bad_supplied_mask(function, message):
    with pytest.raises(MaskError, match=message):
        converted(HandWritten(), mask=function)(*padded_ids(UNEVEN))


def test_a_norm_shared_by_depths_is_refused_by_name():
    model = tidnorm.convert(
        hugging_face("albert", **ENCODER, embedding_size=8)(), total_steps=10, passes_per_step=4
    )
    with pytest.raises(TidnormError, match=r"albert_layers.0.attention.LayerNorm is a shared norm"):
        model.train()(*padded_ids(UNEVEN))
    tidnorm.freeze(model)
    model(*padded_ids(UNEVEN))[0].sum().backward()


def test_one_block_registered_twice_is_refused_by_name():
    model = HandWritten()
    model.blocks = nn.ModuleList([Block()] * 2)
    with pytest.raises(TidnormError, match=r"blocks.0.norm1 is a shared norm"):
        converted(model)(*padded_ids(UNEVEN))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = HandWritten()

    def forward(self, ids_a, mask_a, ids_b, mask_b):
        return self.tower(ids_a, mask_a)[:, 0] * self.tower(ids_b, mask_b)[:, 0]


def test_two_towers_count_as_two_passes():
    first, second = padded_ids(UNEVEN), padded_ids((2, 7, 4), seed=1)
    model = tidnorm.convert(Towers(), total_steps=10, passes_per_step=2)
    assert_follow(masks_used(model, *first, *second), second[1])
    model(*first, *second).sum().backward()
    assert {layer.passes for layer in layers_of(model).values()} == {2}
    with pytest.raises(TidnormError, match="passes_per_step"):
        tidnorm.convert(Towers(), total_steps=10)(*first, *second)


class Conformer(nn.Module):
    """Padding leaks through its convolution, so no trial can show which tokens it is."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH))

    def forward(self, x, pad_mask):
        return attend(self.convolution(x.mT).mT, ~pad_mask[:, None])


@pytest.mark.parametrize("lengths", [UNEVEN, (WIDTH, 5, 3)])
def test_a_channels_first_norm(lengths):
    real = real_tokens(lengths)
    assert_follow(masks_used(converted(Conformer()), torch.randn(*real.shape, WIDTH), ~real), real)


@pytest.mark.filterwarnings("ignore:tidnorm left")
def test_hugging_faces_conformer_and_patchtst():
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    frontend = {
        "conv_dim": (8,),
        "conv_stride": (4,),
        "conv_kernel": (4,),
        "num_conv_pos_embedding_groups": 2,
    }
    build = hugging_face("wav2vec2-conformer", **sizes, **frontend, apply_spec_augment=False)
    sound, mask = torch.randn(3, 28), real_tokens((28, 20, 12)).long()
    masks = masks_used(converted(build(), include="encoder.*"), sound, mask)
    assert "encoder.layers.0.conv_module.batch_norm" in masks
    assert_follow(masks, real_tokens(UNEVEN))
    # Its first norm runs on frames while the only mask is still one over samples.
    with pytest.raises(MaskError, match=r"feature_projection.layer_norm got input \(3, 7, 8\)"):
        converted(build(), include="*layer_norm").train()(sound, mask)

    series = hugging_face(
        "patchtst", num_input_channels=2, context_length=16, patch_length=4, patch_stride=4, d_model=8
    )
    assert_follow(masks_used(converted(series()), torch.randn(3, 16, 2), torch.ones(3, 16, 2)), None)
