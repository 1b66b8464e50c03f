"""The errors that tidnorm raises on purpose. The command line prints them without a traceback."""

from importlib import import_module
from types import ModuleType

_EXTRAS = {
    "transformers": "transformers sentence-transformers",
    "audio": "soundfile soxr",
    "timm": "timm",
    "lightning": "lightning",
    "onnx": "onnx onnxruntime onnxscript",
}


class TidnormError(RuntimeError):
    """Something cannot be done right. The message names the thing, the cause and the way out."""


class InputError(TidnormError, ValueError):
    """A file, an option or an argument is not usable."""


class MaskError(InputError):
    """A norm cannot tell which of its tokens are real."""


class MaskMisfitError(MaskError):
    """A norm sees more or fewer positions than the mask of its sequences has."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise TidnormError(
            f"This needs {error.name}, from tidnorm's {extra} extra. Run: pip install {_EXTRAS[extra]}"
        ) from error
