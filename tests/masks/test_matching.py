"""Which of the masks in reach a norm follows, and how it lies over the norm's input."""

import pytest
import torch
from support.conversion import assert_follow, attend, converted, layers_of, masks_used
from support.families import (
    BART,
    CLASSIFIER,
    ENCODER,
    FAMILIES,
    SEQ2SEQ,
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


class SequenceFirst(HandWritten):
    def forward(self, ids, attention_mask):
        x = self.blocks[0](self.embedding(ids), attention_mask)
        return self.norm(x.transpose(0, 1).contiguous())


@pytest.mark.parametrize("supplied", [None, lambda ids, attention_mask: attention_mask])
def test_a_norm_that_sees_time_first_keeps_that_when_the_sizes_coincide(supplied):
    model = converted(SequenceFirst(), mask=supplied)
    for lengths in (UNEVEN, SQUARE):
        ids, real = padded_ids(lengths)
        assert_follow(
            masks_used(model, ids, real), lambda name, real=real: real.T if name == "norm" else real
        )


def test_sizes_that_coincide_from_the_start_are_refused_where_it_matters():
    ids, real = padded_ids(SQUARE)
    converted(SequenceFirst())(*padded_ids((4,) * 4))
    with pytest.raises(MaskError, match="sizes coincide"):
        converted(SequenceFirst())(ids, real)
    output = converted(SequenceFirst(), mask=lambda ids, mask: mask)(ids, real)
    with pytest.raises(MaskError, match="or transposed"):
        output[real.T].sin().sum().backward()


class OwnMask(nn.Module):
    """It makes its mask itself, and shows it to torch's layer."""

    def __init__(self, padding_idx=None, early=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx)
        self.early = nn.LayerNorm(WIDTH) if early else nn.Identity()
        self.layer, self.norm = (
            nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True),
            nn.LayerNorm(WIDTH),
        )

    def forward(self, ids):
        return self.norm(self.layer(self.early(self.embedding(ids)), src_key_padding_mask=ids == 0))


@SHAPES
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0, "early": True}])
def test_a_mask_that_the_model_shows_to_a_library(lengths, options):
    ids, real = padded_ids(lengths)
    model = converted(OwnMask(**options))
    for _ in range(2):
        assert_follow(masks_used(model, ids), real)


def test_a_norm_that_runs_before_the_model_shows_its_mask():
    ids, real = padded_ids((7, 6, 7))
    model = converted(OwnMask(early=True))
    for _ in range(2):
        with pytest.raises(MaskError, match="early runs before the model shows its mask"):
            model(ids)
    assert_follow(masks_used(converted(OwnMask(early=True), mask=lambda ids: ids != 0), ids), real)


class Translator(nn.Module):
    """All its norms sit beside both masks."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.a, self.b, self.c, self.d = (nn.LayerNorm(WIDTH) for _ in range(4))

    def forward(self, src, tgt, src_attention_mask, tgt_attention_mask=None):
        src_mask, tgt_mask = src_attention_mask, tgt_attention_mask
        target = self.c(self.embedding(tgt))
        memory = self.b(attend(self.a(self.embedding(src)), src_mask[:, None]))
        if tgt_mask is not None:
            target = attend(target, tgt_mask[:, None])
        return self.d(attend(target, src_mask[:, None], memory))


@pytest.mark.parametrize("masked", [True, False])
def test_each_side_of_a_translator_follows_its_own_mask_once_their_lengths_have_differed(masked):
    model, (src, src_real) = converted(Translator()), padded_ids(UNEVEN)
    with pytest.raises(MaskError, match="sizes coincide"):
        model(src, *padded_ids((7, 7, 7))[:1], src_real)
    for lengths in [(2, 5, 4), (2, 7, 4)] if masked else [(5, 5, 5), (7, 7, 7)]:
        tgt, tgt_real = padded_ids(lengths, seed=1)
        masks = masks_used(model, src, tgt, src_real, tgt_real if masked else None)
        assert_follow(masks, lambda name, tgt_real=tgt_real: src_real if name in "ab" else tgt_real)


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("target_lengths", [(2, 7, 4), (2, 5, 4)], ids=["equal", "unequal"])
def test_a_decoder_is_never_given_the_encoders_mask(name, target_lengths):
    (ids, real), (target, target_real) = padded_ids(UNEVEN), padded_ids(target_lengths, seed=1)
    model = converted(FAMILIES[name].build())
    for decoder, expected in [
        ({"decoder_input_ids": target}, target_real),
        ({"decoder_input_ids": padded_ids([target.shape[1]] * 3)[0]}, None),
        ({"labels": target.masked_fill(~target_real, -100)}, target_real),
        ({"decoder_input_ids": target, "decoder_attention_mask": target_real}, target_real),
    ]:
        masks = masks_used(model, ids, real.long(), **decoder)
        assert_follow(masks, lambda name, expected=expected: expected if "decoder" in name else real)


def test_a_decoder_with_more_rows_than_labels_is_an_error():
    sizes = {"hidden_size": WIDTH, "num_encoder_layers": 1, "num_decoder_layers": 1, "vocab_size": VOCABULARY}
    model = converted(hugging_face("prophetnet", SEQ2SEQ, **sizes)())
    (ids, real), (target, target_real) = padded_ids(UNEVEN), padded_ids((2, 5, 4))
    with pytest.raises(MaskError, match=r"got input \(3, 15, 16\) but labels"):
        model(ids, real.long(), labels=target.masked_fill(~target_real, -100), use_cache=False)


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
        def forward(self, ids, attention_mask):
            return self.norm(self.blocks[0](self.embedding(ids), attention_mask)[:, 0])

    ids, real = padded_ids((7, 0, 3))
    assert masks_used(converted(Pooling()), ids, real)["norm"].tolist() == [True, False, True]


def test_norms_on_gathered_tokens_and_on_the_first_token():
    class Gathering(HandWritten):
        def forward(self, ids, attention_mask):
            x = self.embedding(ids)
            return self.norm(x[attention_mask]), self.blocks[0].norm1(
                attend(x, attention_mask[:, None])[:, :1]
            )

    model = converted(Gathering())
    for lengths in [(5, 5, 5), UNEVEN, (2, 6)]:
        assert_follow(masks_used(model, *padded_ids(lengths)), None)


def test_a_token_added_in_front_is_an_error():
    class Prefixed(HandWritten):
        def forward(self, ids, attention_mask):
            return self.norm(self.embedding(nn.functional.pad(ids, (1, 0), value=1)))

    with pytest.raises(
        MaskError, match=r"norm got input \(3, 8, 16\) but attention_mask of Prefixed is \(3, 7\)"
    ):
        converted(Prefixed())(*padded_ids(UNEVEN))


def test_calling_forward_directly_is_an_error():
    with pytest.raises(MaskError, match="cannot tell how to read mask of blocks"):
        converted(HandWritten()).forward(*padded_ids(UNEVEN))


def test_supplied_masks_by_name():
    (src, src_real), (tgt, tgt_real) = padded_ids(UNEVEN), padded_ids((2, 6, 4))
    model = converted(Translator(), mask=lambda src, tgt, _: {"[cd]": tgt != 0, "a": None})
    expected = {"a": None, "b": src_real, "c": tgt_real, "d": tgt_real}
    assert_follow(masks_used(model, src, tgt, src_real), expected.get)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ids, mask: mask.float(), "returned torch.float32"),
        (lambda ids, attention_mask: [1], "returned list"),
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
    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH))

    def forward(self, x, key_padding_mask):
        return attend(self.convolution(x.mT).mT, ~key_padding_mask[:, None])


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


def test_x_transformers_is_shown_its_line():
    x_transformers = pytest.importorskip("x_transformers")
    layers = x_transformers.Encoder(dim=WIDTH, depth=1, heads=2)
    model = converted(
        x_transformers.TransformerWrapper(num_tokens=VOCABULARY, max_seq_len=9, attn_layers=layers)
    )
    ids, real = padded_ids(UNEVEN, length=9)
    with pytest.raises(MaskError, match=r"mask=lambda x, mask, \*\*_: mask\n"):
        model(ids, mask=real)
    tidnorm.set_mask(model, lambda x, mask, **_: mask)
    assert_follow(masks_used(model, ids, mask=real), real)
    report = tidnorm.fold_report(tidnorm.fold(model, {"x": ids, "mask": real}))
    assert len(report.removed) == 3 and not report.left
