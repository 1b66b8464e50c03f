"""Checks on converted models."""

import copy

import torch

import tidnorm
from tidnorm.layers import BatchNorm


def layers_of(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}


def loss_of(rows):
    """Unlike a sum or a sum of squares, this depends on every row after normalising."""
    weights = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
    return (rows.float() * weights.to(rows.device)).mean()


def train(model, family, steps=2, **shape):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        batch = family.batch(seed=step, **shape)
        loss_of(family.real_output(model(**batch), batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def outcome(model, family, batch, run=None):
    """The real rows' output, the gradients and the buffers after one pass of a copy."""
    model = copy.deepcopy(model)
    rows = family.real_output((run(model) if run else model)(**batch), batch)
    loss_of(rows).backward()
    return {"output": rows.detach(), **state_of(model)}


def state_of(model):
    gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {
        name: buffer for name, buffer in model.state_dict().items() if "running" in name or "counters" in name
    }
    return gradients | buffers


def assert_same(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    largest = max(
        (float(value.abs().max()) for name, value in expected.items() if name.endswith(".grad")), default=0
    )
    for name, value in expected.items():
        scale = largest if name.endswith(".grad") else max(float(value.abs().max()), 1e-2)
        torch.testing.assert_close(
            actual[name], value, rtol=0, atol=tolerance * scale, msg=lambda text, name=name: f"{name}: {text}"
        )


def masks_used(model, *args, **kwargs):
    """The mask that each layer resolves in one training pass."""
    masks = {}

    def spy(name, resolve):
        def resolve_mask(x, mask=None):
            masks[name] = resolve(x, mask)
            return masks[name]

        return resolve_mask

    for name, layer in layers_of(model).items():
        layer.resolve_mask = spy(name, layer.resolve_mask)
    try:
        model(*args, **kwargs)
    finally:
        for layer in layers_of(model).values():
            del layer.resolve_mask
    return masks


def converted(model, **options):
    return tidnorm.convert(model, "bn", **options).train()


def assert_follow(masks, expected):
    assert masks
    for name, mask in masks.items():
        wanted = expected(name) if callable(expected) else expected
        if wanted is None or wanted.all():
            assert mask is None or mask.all(), name
        else:
            assert mask is not None and torch.equal(mask, wanted), name


def attend(x, allowed, memory=None):
    memory = x if memory is None else memory
    return x + (x @ memory.mT / x.shape[-1]).masked_fill(~allowed, -1e9).softmax(-1) @ memory


def causal(real):
    return real[:, None] & torch.ones(real.shape[1], real.shape[1], dtype=torch.bool).tril()
