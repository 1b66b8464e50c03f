"""Folders of pictures and of recordings as batches for a model, through its own processor."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tidnorm._core.batches import Reservoir
from tidnorm._core.errors import InputError
from tidnorm._core.progress import progress_bar
from tidnorm.formats.audio import RECORDINGS, decode_recording
from tidnorm.formats.collections import members
from tidnorm.formats.images import PICTURES, decode_picture
from tidnorm.integrations.transformers.loading import Pretrained

PICTURES_AT_ONCE = 8

_MOST_PICTURES, _MOST_BYTES, _MOST_WINDOWS = 3000, 2**31, 1500
_FINEST = 512  # A large JPEG decodes several times faster at a fraction of its size.
_SECONDS_WITHOUT_A_WINDOW = 10
_PAUSE_SECONDS, _ALONE = 0.3, 0.6
_FEWEST_SAMPLES = 0.1  # In seconds. A convolution needs some.

Report = Callable[[str], None]


def of_pictures(pretrained: Pretrained, pictures: Sequence[Any]) -> dict[str, Tensor]:
    return dict(pretrained.processor(images=list(pictures), return_tensors="pt"))


def of_samples(pretrained: Pretrained, samples: np.ndarray) -> dict[str, Tensor]:
    extractor = _extractor(pretrained)
    short = max(0, int(_FEWEST_SAMPLES * extractor.sampling_rate) - len(samples))
    return dict(
        extractor(np.pad(samples, (0, short)), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    )


def picture_batches(pretrained: Pretrained, path: Path, report: Report) -> Iterator[dict[str, Tensor]]:
    """An even sample. The files are counted first, so that only those of the sample are decoded."""
    notes: list[str] = []
    total = sum(1 for _ in members(path, PICTURES, notes))
    for note in notes:
        report(note)
    first = of_pictures(pretrained, [next(decode_picture(member) for member in members(path, PICTURES))])
    most = max(2, _MOST_BYTES // sum(tensor.nbytes for tensor in first.values()))
    chosen = set(random.Random(0).sample(range(total), min(total, most, _MOST_PICTURES)))
    found = enumerate(members(path, PICTURES))
    pictures = (decode_picture(member, _FINEST) for index, member in found if index in chosen)
    batches: list[dict[str, Tensor]] = []
    with progress_bar("Reading pictures", len(chosen), shown=True) as show:
        while some := list(islice(pictures, PICTURES_AT_ONCE)):
            batches.append(of_pictures(pretrained, some))
            show(min(len(chosen), len(batches) * PICTURES_AT_ONCE))
    random.Random(0).shuffle(batches)  # A short run reads only the first.
    return (batches.pop() for _ in range(len(batches)))


def speech_batches(pretrained: Pretrained, path: Path, report: Report) -> Iterator[dict[str, Tensor]]:
    """Most windows are one recording, as in use. The rest join several, since a full one costs no more."""
    notes: list[str] = []
    rng = random.Random(0)
    pieces = (
        piece for member in members(path, RECORDINGS, notes) for piece in windows_of(pretrained, member)
    )
    windows = Reservoir(_MOST_WINDOWS, _joined(pretrained, pieces, rng), rng).items
    for note in notes:
        report(note)
    if not windows:
        raise InputError(f"The recordings in {path} are empty.")
    rng.shuffle(windows)
    return (of_samples(pretrained, window) for window in windows)


def windows_of(pretrained: Pretrained, member: Any) -> Iterator[np.ndarray]:
    """A recording in pieces that the model takes, each cut at the quietest place of its last fifth."""
    rate, window = _extractor(pretrained).sampling_rate, _window(pretrained)
    samples, frame = decode_recording(member, rate), max(1, min(rate // 10, window // 10))
    while len(samples) > window:
        frames = samples[window - window // 5 // frame * frame : window].reshape(-1, frame)
        end = window - (len(frames) - int(np.square(frames).sum(1).argmin())) * frame + frame // 2
        yield samples[:end].copy()
        samples = samples[end:]
    if len(samples):
        yield samples.copy()


def _joined(pretrained: Pretrained, pieces: Iterator[np.ndarray], rng: random.Random) -> Iterator[np.ndarray]:
    window, pause = _window(pretrained), int(_PAUSE_SECONDS * _extractor(pretrained).sampling_rate)
    joined, wanted = np.zeros(0, np.float32), 0.0
    for piece in pieces:
        if len(joined) and len(joined) + pause + len(piece) <= wanted:
            joined = np.concatenate([joined, np.zeros(pause, np.float32), piece])
            continue
        if len(joined):
            yield joined
        joined, wanted = piece, 0 if rng.random() < _ALONE else window * rng.uniform(0.5, 1)
    if len(joined):
        yield joined


def _extractor(pretrained: Pretrained) -> Any:
    return getattr(pretrained.processor, "feature_extractor", pretrained.processor)


def _window(pretrained: Pretrained) -> int:
    extractor = _extractor(pretrained)
    return getattr(extractor, "n_samples", _SECONDS_WITHOUT_A_WINDOW * extractor.sampling_rate)
