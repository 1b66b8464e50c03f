"""What the name of an argument or of a module says. No `re` on this path: the compiler cannot trace it."""

_SOURCE = {"src", "source", "enc", "encoder", "memory", "mem", "context", "ctx", "kv", "cross"}
_TARGET = {"tgt", "trg", "target", "dec", "decoder"}
_MASK = {"mask", "masks", "pad", "padding", "paddings", "valid"}
# These choose among real tokens.
_SELECTION = {
    "head",
    "loss",
    "label",
    "labels",
    "mlm",
    "global",
    "special",
    "masked",
    "dropout",
    "perm",
    "cls",
}
_LENGTH = {"len", "lens", "length", "lengths", "ilens", "xlens", "seqlen", "seqlens"}
_OF_THE_INPUT = {"seq", "sequence", "input", "inputs", "src", "source", "valid", "real", "true", "actual"}
_LABELS = {"label", "labels", "targets", "tags", "y"}
_POSITIONS = {"type", "types", "segment", "segments", "position", "positions", "pos"}


def words(name: str) -> list[str]:
    if not name.islower():
        name = "".join([f"_{c}" if c.isupper() and name[i - 1].islower() else c for i, c in enumerate(name)])
    return [word.rstrip("0123456789") for word in name.lower().replace(".", "_").split("_") if word]


def _mentions(name: str, some: set[str]) -> bool:
    return any([word in some for word in words(name)])  # noqa: C419


def is_mask(name: str) -> bool:
    return _mentions(name, _MASK) and not is_selection(name) and not is_lengths(name)


def is_selection(name: str) -> bool:
    return _mentions(name, _SELECTION)


def is_lengths(name: str) -> bool:
    return _mentions(name, _LENGTH)


def measures(lengths: str, argument: str, is_first: bool) -> bool:
    """Whether these are that argument's lengths: `src_len` for `src`, or plain `lengths` for the first."""
    subject = [word for word in words(lengths) if word not in _LENGTH]
    named = any([own.startswith(word) for word in subject for own in words(argument)])  # noqa: C419
    return named or (is_first and not [word for word in subject if word not in _OF_THE_INPUT])


def is_annotation(name: str) -> bool:
    """Whether it describes another argument's tokens rather than bringing its own."""
    return _mentions(name, _LABELS) or is_layout(name)


def is_layout(name: str) -> bool:
    return _mentions(name, _MASK | _POSITIONS)


def is_source(name: str) -> bool:
    return _mentions(name, _SOURCE)


def is_target(name: str) -> bool:
    """Whether it belongs to the decoder's side of an encoder-decoder."""
    return _mentions(name, _TARGET)


def side_glob(path: str) -> str:
    """The glob of the encoder or the decoder that this module is in."""
    parts = path.split(".")
    end = next(i for i, part in enumerate(parts, 1) if is_source(part) != is_target(part))
    return ".".join(parts[:end] + ["*"] * (end < len(parts)))
