"""Tiny Hugging Face folders, with a tokenizer, and text for them."""

import random

import torch
from support.families import VOCABULARY

SPECIAL = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
WORDS = [f"w{index}" for index in range(len(SPECIAL), VOCABULARY)]


def write_model(folder, make, framed=True):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if framed:
        core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    names = ("pad_token", "cls_token", "sep_token", "unk_token", "mask_token")
    inputs = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]} if framed else {}
    special = dict(zip(names, SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special, **inputs).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    make().save_pretrained(folder)
    return folder


def sentences(count):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 14))) for _ in range(count)]


def write_sentences(path, count=300):
    path.write_text("\n".join(sentences(count)))
    return path
