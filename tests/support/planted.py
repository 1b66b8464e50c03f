"""Small models and data with one cause of a train/eval gap planted in them, or none."""

import torch
from torch import nn

from tidnorm.layers import MaskedBatchNorm

FEATURES, VOCABULARY = 8, 50


class TokenBatchNorm(nn.BatchNorm1d):
    """Stock BN as it is usually put into a Transformer. It never sees the mask."""

    def forward(self, x, mask=None):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Encoder(nn.Module):
    """A Transformer on vectors, or on token ids if `tokens`."""

    def __init__(self, norm=MaskedBatchNorm, *, width=16, depth=2, pre=False, causal=False, tokens=False):
        super().__init__()
        self.pre, self.causal = pre, causal
        self.embed = nn.Embedding(VOCABULARY, width) if tokens else nn.Linear(FEATURES, width)
        self.attend = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(depth))
        self.feed = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(2 * width, width)
            )
            for _ in range(depth)
        )
        self.norms = nn.ModuleList(norm(width) for _ in range(2 * depth))
        self.head = nn.Linear(width, 5)

    def forward(self, x, mask=None):
        x = self.embed(x)
        allowed = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
        allowed = allowed.tril() if self.causal else allowed
        allowed = allowed if mask is None else allowed & mask[:, None]
        for index, norm in enumerate(self.norms):
            h = self._normalise(norm, x, mask) if self.pre else x
            if index % 2:
                h = self.feed[index // 2](h)
            else:
                h = nn.functional.scaled_dot_product_attention(
                    *self.attend[index // 2](h).chunk(3, -1), allowed
                )
            x = x + h if self.pre else self._normalise(norm, x + h, mask)
        return self.head(x)

    @staticmethod
    def _normalise(norm, x, mask):
        return norm(x) if isinstance(norm, nn.LayerNorm) else norm(x, mask)


def own_mask(x, mask):
    return mask


def perceptron(width=32, depth=3):
    sizes = [FEATURES, *[width] * depth]
    blocks = [[nn.Linear(a, width), nn.BatchNorm1d(width), nn.ReLU()] for a in sizes[:-1]]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, 4))


def convnet(width=8, depth=3):
    sizes = [3, *[width] * depth]
    blocks = [[nn.Conv2d(a, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()] for a in sizes[:-1]]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(width, 4, 1))


def vectors(size=256, batches=8):
    return list(torch.randn(batches, size, FEATURES))


def images(size=32, batches=6):
    """Each has its own tint, as photographs do."""
    return list(torch.randn(batches, size, 3, 6, 6) + 0.5 * torch.randn(batches, size, 3, 1, 1))


def sequences(size=32, batches=8, shortest=6, longest=20, ordered=False, signal=None, tokens=False):
    """Padded with zeros. `signal(position, length)` is added to every feature."""
    lengths = torch.randint(shortest, longest + 1, (batches * size,))
    groups = (lengths.sort().values if ordered else lengths).view(batches, size)
    result = []
    for group in groups[torch.randperm(batches)]:
        positions = torch.arange(int(group.max()))
        mask = positions < group[:, None]
        if tokens:
            x = torch.randint(1, VOCABULARY, mask.shape) * mask
        else:
            added = 1.0 if signal is None else signal(positions, group[:, None]).expand(mask.shape)[..., None]
            x = (torch.randn(*mask.shape, FEATURES) + added) * mask[..., None]
        result.append({"x": x, "mask": mask})
    return result


def settle(model, batches, passes=64):
    """Bring the running statistics to where training on these batches would, with the weights fixed."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    ours = any(hasattr(module, "mask_source") for module in model.modules())
    for index in range(passes):
        batch = batches[index % len(batches)]
        with torch.set_grad_enabled(ours):
            output = model(**batch) if isinstance(batch, dict) else model(batch)
        if ours:
            output.sum().backward()
    model.zero_grad()
    return model.eval()


def jolt(model, amount=0.7):
    """Move every weight matrix, as training does when the statistics are not updated with it."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter += amount * parameter.std() * torch.randn_like(parameter)
    return model
