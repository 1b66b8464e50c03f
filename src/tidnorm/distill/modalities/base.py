"""What a modality gives the run."""

import random
from collections.abc import Iterator
from typing import Protocol

from tidnorm._core.batches import Batch


class Augmentation(Protocol):
    """Inputs unlike the user's, made from theirs. A student is only right where it has been trained."""

    def varied(self, batch: Batch, rng: random.Random) -> Batch:
        """A real batch, changed so that it is still of the real form."""

    def odd(self, tokens: int, rng: random.Random) -> Batch:
        """A batch of about so many tokens, of one of the odd kinds."""

    def openings(self, tokens: int, rng: random.Random) -> Iterator[Batch]:
        """Batches of first tokens, where those vary."""

    def checks(self) -> dict[str, list[Batch]]:
        """A fixed set of batches of each odd kind."""
