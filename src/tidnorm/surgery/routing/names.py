"""What the name of an argument says about it."""

import re

SOURCE, NEUTRAL, TARGET = range(3)  # Information flows this way, as from an encoder to its decoder.

_SOURCE_WORDS = {"src", "source", "enc", "encoder", "memory", "mem", "context", "ctx", "kv", "cross"}
_TARGET_WORDS = {"tgt", "trg", "target", "targets", "dec", "decoder"}
_MASK_WORDS = {"mask", "masks", "pad", "padding", "paddings", "padded", "valid"}
_OTHER_MASKS = {"head", "loss", "label", "labels", "mlm", "global", "special", "masked", "dropout", "perm"}
_LENGTH_WORDS = {"len", "lens", "length", "lengths", "ilens", "seqlen", "seqlens"}
_ANNOTATION_WORDS = {
    "label",
    "labels",
    "type",
    "types",
    "segment",
    "segments",
    "position",
    "positions",
    "pos",
}


def words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_mask(name: str) -> bool:
    """Whether it may be a padding mask. Its polarity and layout are still open."""
    return bool(words(name) & _MASK_WORDS) and not is_other_mask(name)


def is_other_mask(name: str) -> bool:
    return bool(words(name) & _OTHER_MASKS)


def is_lengths(name: str) -> bool:
    return bool(words(name) & _LENGTH_WORDS)


def is_labels(name: str) -> bool:
    return bool(words(name) & {"label", "labels", "target", "targets", "y"})


def is_annotation(name: str) -> bool:
    """Whether it describes another argument's tokens rather than bringing its own."""
    return bool(words(name) & (_ANNOTATION_WORDS | _MASK_WORDS))


def is_cache(name: str) -> bool:
    return bool(words(name) & {"cache", "past"})


def mentions_padding(name: str) -> bool:
    return any(word.startswith("pad") for word in words(name))


def side(name: str) -> int:
    found = words(name)
    return TARGET if found & _TARGET_WORDS else SOURCE if found & _SOURCE_WORDS else NEUTRAL


def kinship(mask: str, data: str) -> tuple[int, int]:
    """Sorts first the argument that a mask most likely belongs to."""
    return abs(side(mask) - side(data)), -len(words(mask) & words(data))
