"""A recording in any of the usual formats, as one channel at a given rate."""

from typing import TYPE_CHECKING

from tidnorm._core.errors import InputError, import_extra
from tidnorm.formats.collections import Kind, Member

if TYPE_CHECKING:
    import numpy as np

MAX_SECONDS = 4 * 3600
RECORDINGS = Kind(
    "recordings",
    "WAV, FLAC, MP3, Ogg, Opus, AIFF",
    (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".sph"),
    2**31,
)
_BLOCK = 2**18


def decode_recording(member: Member, rate: int) -> "np.ndarray":
    """Float32 samples from -1 to 1. It is read in blocks, so only the result is held."""
    import numpy as np

    soundfile, soxr = import_extra("soundfile", "audio"), import_extra("soxr", "audio")
    try:
        with soundfile.SoundFile(member.file) as sound:
            if sound.frames > MAX_SECONDS * sound.samplerate:
                raise ValueError(f"over {MAX_SECONDS // 3600} hours")
            stream, parts = soxr.ResampleStream(sound.samplerate, rate, 1), []
            while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
                parts.append(stream.resample_chunk(block.mean(1)))
        samples = np.concatenate([*parts, stream.resample_chunk(np.zeros(0, np.float32), last=True)])
        if not np.isfinite(samples).all():
            raise ValueError("it holds a NaN or an infinity")
    except (soundfile.SoundFileError, ValueError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise InputError(
            f"Cannot read {member.place} as a recording ({cause}). Replace or remove it."
        ) from error
    return samples
