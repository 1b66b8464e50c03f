"""Image classification, scored by accuracy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tidnorm.experiments.examples import Batch, Examples
from tidnorm.experiments.tasks.base import Task
from tidnorm.formats import Picture


class Image(Task):
    def encode(self, items: list[Picture], report: Callable[[str], None]) -> Examples:
        patches = (self.settings.image_size // self.settings.patch_size) ** 2
        images = torch.from_numpy(np.stack([item.pixels for item in items]))
        columns = {"images": images, "labels": torch.tensor(self.answers(items))}
        return Examples(np.full((len(items), 1), patches), columns=columns)

    def augment(self, batch: Batch) -> Batch:
        """Shift each picture by up to an eighth of its side, and mirror half of them."""
        if not self.settings.augment:
            return batch
        images = batch["images"]
        count, side, device = len(images), self.settings.image_size, images.device
        shifts = torch.randint(-(side // 8), side // 8 + 1, (2, count, 1), device=device)
        rows, columns = (torch.arange(side, device=device) + shifts).clamp(0, side - 1)
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, side - 1 - columns, columns)
        each = torch.arange(count, device=device)[:, None, None]
        return batch | {"images": images[each, rows[:, :, None], columns[:, None]]}

    def predict(
        self, model: Any, items: list[tuple[str, np.ndarray]], report: Callable[[str], None]
    ) -> list[str]:
        choices = self.choose(model, self.encode([Picture(pixels, "") for _, pixels in items], report))
        return [f"{name}\t{self.labels[choice]}" for (name, _), choice in zip(items, choices, strict=True)]

    def example_items(self) -> list[Picture]:
        side = self.settings.image_size
        images = np.random.default_rng(0).integers(256, size=(3, side, side, 3), dtype=np.uint8)
        return [Picture(pixels, "") for pixels in images]
