"""Tokenizers learned from the training text. All begin with the same three special tokens."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
from tokenizers import Tokenizer, models, trainers

Ids = Sequence[int]

PAD, UNKNOWN, END = range(3)
SPECIALS = ["<pad>", "<unk>", "</s>"]

# Scripts that are written without spaces, as ranges that both `re` and `tokenizers` read.
UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"

_LEARNING_CHARACTERS = 3_000_000
_TEXTS_AT_ONCE = 2048
_CHARACTERS_PER_TOKEN = 5


def word_tokenizer(counts: Counter[str], size: int, min_count: int) -> Tokenizer:
    """A token for each of the `size` commonest words."""
    words = [word for word, count in counts.most_common(size) if count >= min_count]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(chain(SPECIALS, words)))}
    return Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIALS[UNKNOWN]))


def subword_tokenizer(texts: Sequence[str], size: int, **stages: object) -> Tokenizer:
    """Byte-pair encoding with the given stages, such as `normalizer`, learned from an even sample."""
    tokenizer = Tokenizer(models.BPE(unk_token=SPECIALS[UNKNOWN]))
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    stride = 1 + sum(map(len, texts)) // _LEARNING_CHARACTERS
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, special_tokens=SPECIALS, show_progress=False
    )
    tokenizer.train_from_iterator(texts[::stride], trainer)
    return tokenizer


def token_ids(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Ids]:
    """The ids of each text. Encodings and lists of ints are large, so only some exist at a time."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        for encoding in tokenizer.encode_batch_fast(texts[start : start + _TEXTS_AT_ONCE]):
            yield array("i", encoding.ids)


def joined(texts: Iterable[Ids]) -> np.ndarray:
    """All the ids in one array, with END after each text."""
    return np.fromiter(chain.from_iterable(chain(text, [END]) for text in texts), dtype=np.int64)


def truncated_ids(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    max_length: int,
    report: Callable[[str], None],
    noun: str = "texts",
) -> list[Ids]:
    """The first ids of each text, leaving room for one special token. Reports how many texts were cut."""
    # Tokenising takes most of the time, so stop early, and read on only where that gave too few tokens.
    characters = _CHARACTERS_PER_TOKEN * max_length
    ids = list(token_ids(tokenizer, [text[:characters] for text in texts]))
    short = [i for i, text in enumerate(texts) if len(text) > characters and len(ids[i]) < max_length + 8]
    for index, whole in zip(short, token_ids(tokenizer, [texts[i] for i in short]), strict=True):
        ids[index] = whole
    if cut := sum(len(text) >= max_length for text in ids):
        report(f"{cut:,} of {len(texts):,} {noun} are cut to max_length ({max_length} tokens).")
    return [text[: max_length - 1] for text in ids]
