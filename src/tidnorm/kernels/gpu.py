"""The GPU back end, for float32, bfloat16 and float16: two Triton launches each way."""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tidnorm._core.internals import current_gpu, relaunch
from tidnorm.kernels import gpu_rows
from tidnorm.kernels.contract import SLOPE, STATS_ROWS, Rule, State, row_stride


class Tiling(NamedTuple):
    """How a kernel divides the input."""

    tile_bytes: int
    row_bytes: int  # of a tile
    warps: int
    programs_per_core: int
    stages: int


# Chosen with `benchmarks/tune_gpu.py` on an H100. The second of each pair is for rows that are no multiple
# of 16 bytes, which cannot be loaded as vectors.
TILINGS = {
    "forward_sums": (Tiling(8192, 128, 4, 3, 3), Tiling(4096, 128, 8, 4, 1)),
    "forward_map": (Tiling(16384, 128, 8, 2, 1), Tiling(8192, 128, 16, 2, 1)),
    "backward_sums": (Tiling(8192, 128, 4, 2, 3), Tiling(2048, 128, 4, 6, 1)),
    "backward_map": (Tiling(8192, 256, 4, 2, 3), Tiling(4096, 128, 8, 4, 1)),
}
_MAX_PARTS = 128  # Each program of a map reads every part's sums.


class _Plan:
    """One kernel's launch, for one width, element size and device."""

    def __init__(self, name: str, width: int, element_size: int, device: int) -> None:
        tiling = TILINGS[name][width * element_size % 16 > 0]
        cores = torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 2
        self.kernel, self.warps, self.device = getattr(gpu_rows, name), tiling.warps, device
        self.columns = min(tiling.row_bytes // element_size, max(16, _power_of_two(width)))
        self.rows = tiling.tile_bytes // element_size // self.columns
        self.tile = self.rows, self.columns, tiling.stages
        self.blocks = -(-width // self.columns)
        # All programs are resident at once: a second wave would pay for the rule again.
        self.programs = max(1, cores * tiling.programs_per_core // self.blocks)
        if name.endswith("sums"):
            self.programs = min(self.programs, _MAX_PARTS)
        self.capacity = _power_of_two(self.programs)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def programs_for(self, rows: int) -> int:
        return min(self.programs, -(-rows // self.rows))

    def launch(
        self, programs: int, tensors: tuple[Tensor | None, ...], numbers: tuple[float, ...], *constants: int
    ) -> None:
        """Triton's own dispatch costs more than a small input's kernel, so only the first launch takes it."""
        if self.device >= 0 and current_gpu() != self.device:
            with torch.cuda.device(self.device):
                return self.launch(programs, tensors, numbers, *constants)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Only x and dy can be views at odd addresses, and they come first.
        alignment = (addresses[0] or 0) % 16, (addresses[1] or 0) % 16
        key = (alignment, constants, *[None if tensor is None else tensor.dtype for tensor in tensors])
        compiled, grid = self._compiled.get(key), (self.blocks, programs)
        if compiled is None or not relaunch(compiled, grid, self.device, *addresses, *numbers, *constants):
            self._compiled[key] = self.kernel[grid](*tensors, *numbers, *constants, num_warps=self.warps)
        return None


plan = cache(_Plan)


def forward_sums(x: Tensor, mask: Tensor | None, counters: Tensor | None) -> Tensor:
    own, rows, width = _layout("forward_sums", x)
    parts, stride = own.programs_for(rows), row_stride(x, width)
    step = gcd(stride, 16)
    sums = x.new_empty((parts, 3, width), dtype=torch.float32)
    own.launch(parts, (x, mask, counters, sums), (rows, stride // step), width, step, *own.tile)
    return sums


def forward_map(
    x: Tensor,
    mask: Tensor | None,
    sums: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    state: State,
    rule: Rule,
    out: Tensor | None,
) -> Tensor:
    own, rows, width = _layout("forward_map", x)
    capacity, stride = (
        plan("forward_sums", width, x.element_size(), own.device).capacity,
        row_stride(x, width),
    )
    step = gcd(stride, 16)
    stats = sums.new_empty((STATS_ROWS, width))
    own.launch(
        1 if out is None else own.programs_for(rows),
        (x, mask, sums, weight, bias, *state[:4], stats, out),
        (rows, stride // step, sums.shape[0], rule.eps, *rule[3:7]),
        *(width, step, *own.tile, capacity),
    )
    return stats


def backward_sums(dy: Tensor, x: Tensor, mask: Tensor | None, stats: Tensor, weight: Tensor | None) -> Tensor:
    own, rows, width = _layout("backward_sums", x)
    parts, dy_stride, x_stride = own.programs_for(rows), row_stride(dy, width), row_stride(x, width)
    step = gcd(dy_stride, x_stride, 16)
    sums = stats.new_empty((parts, 3, width))
    own.launch(
        parts,
        (dy, x, mask, stats, weight, sums),
        (rows, dy_stride // step, x_stride // step),
        *(width, step, *own.tile),
    )
    return sums


def backward_map(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    sums: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    penalty_grad: Tensor | None,
    state: State | None,
    rule: Rule,
    out: Tensor | None,
) -> Tensor:
    own, rows, width = _layout("backward_map", x)
    source = plan("backward_sums", width, x.element_size(), own.device)
    dy_stride, x_stride = row_stride(dy, width), row_stride(x, width)
    step = gcd(dy_stride, x_stride, 16)
    # In the weight's dtype, autograd needs no further launch to cast the parameters' gradients.
    grads = (stats if weight is None or out is None else weight).new_empty((SLOPE + 1, width))
    own.launch(
        1 + (1 if out is None else own.programs_for(rows)),
        (dy, x, mask, sums, stats, weight, penalty_grad, *(state or (None,) * 5), grads, out),
        (rows, dy_stride // step, x_stride // step, sums.shape[0], *rule[:6], rule.freeze_after),
        *(width, step, *own.tile, source.capacity, source.columns if rule.strength else 0),
    )
    return grads


def _layout(name: str, x: Tensor) -> tuple[_Plan, int, int]:
    width = x.shape[-1]
    return plan(name, width, x.element_size(), x.get_device()), x.numel() // width, width


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
