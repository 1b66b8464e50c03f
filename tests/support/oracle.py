"""The batch norms as float64 autograd statements of their definitions, and ways to compare with them."""

import torch

import tidnorm

KINDS = {
    "bn": lambda width, **options: tidnorm.MaskedBatchNorm(width, **options),
    "rbn": lambda width, **options: tidnorm.RegularizedBatchNorm(width, 0.3, 0.2, **options),
    "rbn_l1": lambda width, **options: tidnorm.RegularizedBatchNorm(width, 0.3, 0.2, True, **options),
    "balanced": lambda width, **options: tidnorm.BalancedBatchNorm(width, total_steps=1000, **options),
    "unscheduled": lambda width, **options: tidnorm.BalancedBatchNorm(width, total_steps=None, **options),
    "brn": lambda width, **options: tidnorm.BatchRenorm(width, warmup=1, **options),
    "frozen": lambda width, **options: tidnorm.BalancedBatchNorm(width, total_steps=1000, **options),
}


def random_layer(kind, width, seed=0, device="cpu", **options):
    """A layer some steps into training, with random weights and statistics."""
    generator = torch.Generator().manual_seed(seed)
    layer = KINDS[kind](width, **options)
    with torch.no_grad():
        for vector in (*layer.parameters(), layer.running_mean):
            vector.copy_(torch.randn(width, generator=generator))
        layer.running_var.copy_(torch.randn(width, generator=generator).exp())
        layer.num_batches_tracked.fill_(2)
        layer.counters[0] = 2
    if kind == "frozen":
        layer.freeze()
    return layer.to(device)


def random_batch(shape, seed=0, padding=0.3, dtype=torch.float32, device="cpu"):
    """x, mask and dy."""
    generator = torch.Generator().manual_seed(seed + 1000)
    x = torch.randn(shape, generator=generator) * 1.5 + torch.randn(shape[-1], generator=generator)
    mask = torch.rand(shape[:-1], generator=generator) >= padding
    mask.view(-1)[:2] = True
    return x.to(device, dtype), mask.to(device), torch.randn(shape, generator=generator).to(device, dtype)


def step(layer, x, mask, dy, scale=1.0, forward=None):
    """One forward and backward pass, and everything it produced."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = (forward or layer)(x, mask)
    penalty = tidnorm.penalty(layer)
    torch.autograd.backward(
        [y, penalty * scale] if penalty.requires_grad else [y],
        [dy * scale, None][: 1 + penalty.requires_grad],
    )
    results = {"y": y, "dx": x.grad, "mean": layer.running_mean, "var": layer.running_var, "penalty": penalty}
    results |= {f"d{name}": parameter.grad for name, parameter in layer.named_parameters()}
    return {name: value.detach().clone() for name, value in results.items()}


def expected_step(layer, x, mask, dy):
    """What `step` should give. The layer is left as it is."""
    x, dy = x.detach().double().requires_grad_(), dy.double()
    parameters = {name: value.detach().double().requires_grad_() for name, value in layer.named_parameters()}
    weight, bias = parameters.get("weight", 1.0) + layer.weight_offset, parameters.get("bias", 0.0)
    mask = torch.ones_like(x[..., 0], dtype=torch.bool) if mask is None else mask
    M, V = layer.running_mean.double(), layer.running_var.double()
    m, v = (M, V) if layer.frozen else (x[mask].mean(0), x[mask].var(0, correction=0))
    if layer.num_batches_tracked == 0:
        M, V = m.detach(), v.detach()
    s, S = (v + layer.eps).sqrt(), (V + layer.eps).sqrt()

    max_ratio, max_offset = 1, 0
    if isinstance(layer, tidnorm.BalancedBatchNorm) and layer.total_steps is None:
        max_ratio, max_offset = 3, 5
    elif isinstance(layer, tidnorm.BatchRenorm):
        past = max(0, layer.passes + 1 - layer.warmup) / layer.warmup
        max_ratio, max_offset = 1 + 2 * min(past / 7, 1), 5 * min(past / 4, 1)
    r = (s / S).clamp(1 / max_ratio, max_ratio).detach()
    d = ((m - M) / S).clamp(-max_offset, max_offset).detach()
    y = weight * (r * (x - m) / s + d) + bias

    loss, penalty = (y * dy).sum(), x.new_zeros(())
    if isinstance(layer, tidnorm.RegularizedBatchNorm):
        spread = (v - V).abs() if layer.l1_variance else (s - S).square()
        penalty = layer.mean_weight * (m - M).square().sum() + layer.std_weight * spread.sum()
    elif isinstance(layer, tidnorm.BalancedBatchNorm):
        q = ((m - M).square() + (s - S).square()) / S.square()
        rho = (0.5 / q.mean().sqrt()).clamp(max=layer.strength)
        size = rho * (weight * dy)[mask].norm() * (mask.sum().double() * x.shape[-1]).sqrt() / 2
        loss = loss + (q - 2 * q.detach().clamp(max=0.05) * s / S).mean() * size.detach()
    (loss + penalty).backward()
    results = {"y": y, "dx": x.grad, "penalty": penalty}
    results |= {"mean": M + layer.momentum * (m - M), "var": V + layer.momentum * (v - V)}
    results |= {f"d{name}": parameter.grad for name, parameter in parameters.items()}
    return {name: value.detach() for name, value in results.items()}


def error(actual, expected):
    """Relative L2 error; NaN if either is not finite."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_same(actual, expected, tolerance=1e-5):
    errors = {name: error(actual[name], value) for name, value in expected.items()}
    wrong = {name: value for name, value in errors.items() if not value <= tolerance}
    assert not wrong, wrong
