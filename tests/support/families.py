"""Tiny models of many families, with padded batches for them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

VOCABULARY, WIDTH = 50, 16
LENGTHS = (7, 5, 3)


def real_tokens(lengths, length=None):
    return torch.arange(length or max(lengths)) < torch.tensor(lengths)[:, None]


def padded_ids(lengths, length=None, seed=0, filler=0):
    """The real tokens depend on `seed` alone, whatever the padding's length and content."""
    ids = torch.randint(5, VOCABULARY, (len(lengths), 64), generator=torch.Generator().manual_seed(seed))
    real = real_tokens(lengths, length)
    return torch.where(real, ids[:, : real.shape[1]], filler), real


def target_lengths(lengths):
    return tuple(reversed(lengths))


@dataclass(frozen=True)
class Family:
    make: Callable[[], nn.Module]
    inputs: str  # text, pair (encoder and decoder), image, or the hand-written models' ids or ids_pair

    def build(self, seed=0):
        """A model in training mode, without dropout."""
        torch.manual_seed(seed)
        return self.make().train()

    def batch(self, lengths=LENGTHS, length=None, seed=0, filler=0):
        """Keyword arguments for the model. A decoder gets the same lengths in reverse."""
        if self.inputs == "image":
            generator = torch.Generator().manual_seed(seed)
            return {"pixel_values": torch.randn(len(lengths), 3, 8, 8, generator=generator)}
        ids, real = padded_ids(lengths, length, seed, filler)
        target, target_real = padded_ids(target_lengths(lengths), length, seed + 1000, filler)
        text = {"input_ids": ids, "attention_mask": real.long()}
        return {
            "text": text,
            "pair": text | {"decoder_input_ids": target, "decoder_attention_mask": target_real.long()},
            "ids": {"ids": ids, "attention_mask": real},
            "ids_pair": {"src": ids, "src_mask": real, "tgt": target, "tgt_mask": target_real},
        }[self.inputs]

    def real_output(self, output, batch):
        """The first output, without its padded rows."""
        first = output if isinstance(output, torch.Tensor) else output[0]
        names = ("decoder_attention_mask", "tgt_mask", "attention_mask")
        mask = next((batch[name] for name in names if name in batch), None)
        return first if mask is None or first.dim() < 3 else first[mask.bool()]


def hugging_face(model_type, auto="AutoModel", **settings):
    def make():
        import transformers

        config = transformers.AutoConfig.for_model(model_type, **settings)
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        return getattr(transformers, auto).from_config(config)

    return make


class TorchEncoder(nn.Module):
    def __init__(self, norm_first=False, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=batch_first, norm_first=norm_first)
        final = nn.LayerNorm(WIDTH) if norm_first else None
        self.encoder = nn.TransformerEncoder(
            layer, 2, final, enable_nested_tensor=batch_first and not norm_first
        )
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, ids, attention_mask):
        x = self.embedding(ids if self.batch_first else ids.T)
        y = self.head(self.encoder(x, src_key_padding_mask=~attention_mask))
        return y if self.batch_first else y.transpose(0, 1)


class TorchTranslator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 32, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, src, src_mask, tgt, tgt_mask):
        future = torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool, device=tgt.device).triu(1)
        y = self.transformer(
            self.embedding(src),
            self.embedding(tgt),
            tgt_mask=future,
            src_key_padding_mask=~src_mask,
            tgt_key_padding_mask=~tgt_mask,
            memory_key_padding_mask=~src_mask,
            tgt_is_causal=True,
        )
        return self.head(y)


class OwnNorm(nn.Module):
    """A LayerNorm as tutorials write it."""

    def __init__(self, width):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return self.gamma * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) + self.beta


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.norm1, self.norm2 = norm(WIDTH), norm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ffn = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.ffn(self.norm2(x))


class HandWritten(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(2))
        self.norm, self.head = norm(WIDTH), nn.Linear(WIDTH, 4)

    def forward(self, ids, attention_mask):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, attention_mask)
        return self.head(self.norm(x))


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = _TOKENS | _SIZES | {"intermediate_size": 32, "max_position_embeddings": 72}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
T5 = _TOKENS | {
    "d_model": WIDTH,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
BART = (
    _TOKENS
    | {"d_model": WIDTH, "max_position_embeddings": 72, "decoder_start_token_id": 2}
    | {
        f"{half}_{key}": size
        for half in ("encoder", "decoder")
        for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
    }
)
_GPT2 = _TOKENS | {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 72}
_DISTILBERT = _TOKENS | {"dim": WIDTH, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}
_VIT = _SIZES | {"intermediate_size": 32, "image_size": 8, "patch_size": 4}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 16}
WHISPER |= {"suppress_tokens": None, "begin_suppress_tokens": None}
CLASSIFIER, CAUSAL, SEQ2SEQ = (
    "AutoModelForSequenceClassification",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)

FAMILIES = {
    "bert": Family(hugging_face("bert", CLASSIFIER, **ENCODER), "text"),
    "distilbert": Family(hugging_face("distilbert", CLASSIFIER, **_DISTILBERT), "text"),
    "roberta": Family(hugging_face("roberta", "AutoModelForMaskedLM", **ENCODER), "text"),
    "gpt2": Family(hugging_face("gpt2", CAUSAL, **_GPT2), "text"),
    "llama": Family(hugging_face("llama", CAUSAL, **DECODER), "text"),
    "gemma": Family(hugging_face("gemma", CAUSAL, **DECODER), "text"),
    "t5": Family(hugging_face("t5", SEQ2SEQ, **T5), "pair"),
    "bart": Family(hugging_face("bart", SEQ2SEQ, **BART), "pair"),
    "vit": Family(hugging_face("vit", "AutoModelForImageClassification", **_VIT), "image"),
    "qwen3": Family(hugging_face("qwen3", CAUSAL, **DECODER), "text"),
    "opt": Family(hugging_face("opt", CAUSAL, **ENCODER, ffn_dim=32, word_embed_proj_dim=WIDTH), "text"),
    "torch_post": Family(TorchEncoder, "ids"),
    "torch_pre": Family(lambda: TorchEncoder(norm_first=True), "ids"),
    "torch_sequence_first": Family(lambda: TorchEncoder(batch_first=False), "ids"),
    "torch_translator": Family(TorchTranslator, "ids_pair"),
    "hand_written": Family(HandWritten, "ids"),
    "own_norm": Family(lambda: HandWritten(OwnNorm), "ids"),
}
