"""One layer, forward and backward, beside the other ways to do its job: python benchmarks/layer.py"""

import argparse

import torch
from timing import hardware, keep_freed_memory, kernel_times, peak_megabytes, print_table, wall_times
from torch import nn

import tidnorm

# Batch x length x width, and the share of padding.
SHAPES = {
    "cpu": "8x16x64:0.2 32x32x128:0.22 7x61x333:0.4 64x50x64:0.6 16x128x256:0 128x32x512:0.22 "
    "9x301x777:0.5 256x128x96:0.1 4x256x4096:0 32x512x768:0.22",
    "cuda": "32x32x128:0.22 128x32x512:0.22 7x61x333:0.4 32x512x768:0.22 37x411x777:0.5 512x128x256:0.6 "
    "1024x256x64:0.1 8x1024x4096:0 48x700x1000:0.3 64x1024x1024:0.22",
}
PASSES_OVER_X = 8  # Forward: two reads and a write. Backward: two reads each of x and dy, and a write.


class PlainRBN(nn.BatchNorm1d):
    """Masked RBN as one would write it in PyTorch."""

    def forward(self, x, mask):
        real, count, wide = mask[..., None], mask.sum(), x.float()
        mean = torch.where(real, wide, 0).sum((0, 1)) / count
        var = torch.where(real, wide - mean, 0).square().sum((0, 1)) / count
        std, running_std = (var + self.eps).sqrt(), (self.running_var + self.eps).sqrt()
        penalty = 0.01 * ((mean - self.running_mean).square() + (std - running_std).square()).sum()
        self.running_mean.lerp_(mean.detach(), 0.05)
        self.running_var.lerp_(var.detach(), 0.05)
        return ((wide - mean) * (self.weight / std) + self.bias).to(x.dtype), penalty


def contenders(shape, padding, device, dtype, compiled=True):
    """For each name, a function that runs one forward and backward pass."""
    batch, length, width = shape
    torch.manual_seed(0)
    x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    dy, one = torch.randn_like(x), torch.ones((), device=device)
    spread = min(padding, 1 - padding)
    lengths = length * (1 - padding + torch.linspace(-spread, spread, batch)[torch.randperm(batch)])
    mask = (torch.arange(length) < lengths[:, None]).to(device)

    def job(layer, forward):
        inputs = [x, *layer.to(device).parameters()]

        def run():
            outputs = forward(layer)
            return torch.autograd.grad(outputs, inputs, (dy, one)[: len(outputs)])

        return run

    def gather(layer):
        y = torch.zeros_like(x)
        y[mask] = layer(x[mask])
        return (y,)

    jobs = {
        "balanced": job(tidnorm.BalancedBatchNorm(width, total_steps=10**9), lambda layer: (layer(x, mask),)),
        "rbn": job(
            tidnorm.RegularizedBatchNorm(width), lambda layer: (layer(x, mask), tidnorm.penalty(layer))
        ),
        "gather": job(nn.BatchNorm1d(width), gather),
        "plain": job(PlainRBN(width), lambda layer: layer(x, mask)),
        "layer_norm": job(nn.LayerNorm(width, dtype=dtype), lambda layer: (layer(x),)),
    }
    if compiled:
        torch.compiler.reset()
        jobs["compiled"] = job(torch.compile(PlainRBN(width), dynamic=False), lambda layer: layer(x, mask))
    source, target = x.detach(), torch.empty_like(x)
    return jobs | {"copy": lambda: target.copy_(source)}


def time_cells(times):
    """Our two times, the slower one's speed over each peer, and its time over the floor."""
    ours, floor = max(times["balanced"], times["rbn"]), times["copy"] * PASSES_OVER_X / 2
    peers = {name: f"{times[name] / ours:.2f}x" for name in times if name not in ("balanced", "rbn", "copy")}
    own = {f"{name}, µs": f"{times[name]:.0f}" for name in ("balanced", "rbn")}
    return own | peers | {"time / floor": f"{ours / floor:.2f}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="such as 32x512x768:0.22")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="float32 on the CPU and bfloat16 on a GPU by default")
    parser.add_argument("--seconds", type=float, default=0.25, help="per contender and shape")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer")
    options = parser.parse_args()
    device = options.device
    dtype = getattr(torch, options.dtype or ("bfloat16" if device == "cuda" else "float32"))
    keep_freed_memory()

    tables = {}
    for spec in options.shapes or SHAPES[device].split():
        size, padding = spec.split(":")
        jobs = contenders(
            tuple(map(int, size.split("x"))), float(padding), device, dtype, not options.no_compile
        )
        cells = {"Wall time": time_cells(wall_times(jobs, device, options.seconds))}
        if device == "cuda":
            cells["Device time"] = time_cells({name: kernel_times(job).total() for name, job in jobs.items()})
        del jobs["copy"]
        cells["Peak memory, MB"] = {name: f"{peak_megabytes(job, device):.1f}" for name, job in jobs.items()}
        for title, row in cells.items():
            tables.setdefault(title, []).append({"shape": size, "padding": f"{float(padding):.0%}"} | row)

    print(f"{hardware(device)}, {dtype}. A ratio is the peer's time over that of our slower layer.\n")
    for title, rows in tables.items():
        print(f"{title}\n")
        print_table(list(rows[0]), [row.values() for row in rows])


if __name__ == "__main__":
    main()
