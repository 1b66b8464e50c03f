"""Time each Triton kernel under many tilings, to choose `TILINGS` in kernels/gpu.py.

python benchmarks/tune_gpu.py [--unaligned]
"""

import itertools
import math
import multiprocessing
import os
import sys

import torch
from layer import contenders
from timing import kernel_times
from triton.runtime.errors import OutOfResources

from tidnorm.kernels import gpu

# Shapes and dtypes, then the candidates: (tile bytes, warps, programs per core), row bytes and stages.
ALIGNED = (
    [((32, 512, 768), torch.bfloat16), ((64, 1024, 1024), torch.bfloat16), ((32, 512, 768), torch.float32)],
    [(2048, 4, 6), (4096, 4, 4), (4096, 8, 3), (8192, 4, 2), (8192, 4, 3), (8192, 8, 2), (16384, 8, 2)],
    [128, 256],
    [1, 3, 5],
)
UNALIGNED = (
    [((37, 411, 777), torch.bfloat16), ((37, 411, 777), torch.float32)],
    [(1024, 2, 12), (2048, 4, 6), (2048, 2, 8), (4096, 4, 4), (4096, 8, 4), (8192, 16, 2)],
    [64, 128, 256],
    [1],
)
CASES, *CANDIDATES = UNALIGNED if "--unaligned" in sys.argv else ALIGNED
TILINGS = [
    gpu.Tiling(tile_bytes, row_bytes, warps, programs, stages)
    for (tile_bytes, warps, programs), row_bytes, stages in itertools.product(*CANDIDATES)
]


def use(tiling):
    gpu.TILINGS.update(dict.fromkeys(gpu.TILINGS, (tiling, tiling)))
    gpu.plan.cache_clear()


def compiles(tiling):
    """Whether the tiling fits the GPU. Running this in many processes fills Triton's cache."""
    use(tiling)
    try:
        for shape, dtype in CASES:
            contenders((2, 8, shape[-1]), 0.2, "cuda", dtype, compiled=False)["balanced"]()
    except OutOfResources:
        return False
    return True


def main():
    with multiprocessing.get_context("spawn").Pool(min(12, os.cpu_count())) as pool:
        fitting = list(itertools.compress(TILINGS, pool.map(compiles, TILINGS, chunksize=1)))
    jobs = [contenders(shape, 0.22, "cuda", dtype, compiled=False)["balanced"] for shape, dtype in CASES]
    times = {}
    for tiling in fitting:
        use(tiling)
        times[tiling] = [kernel_times(job, calls=5) for job in jobs]
    for kernel in gpu.TILINGS:
        ranked = sorted(fitting, key=lambda tiling: math.prod(case[kernel] for case in times[tiling]))
        print(kernel)
        for tiling in ranked[:10]:
            print(" ", tuple(tiling), *(f"{case[kernel]:7.1f}" for case in times[tiling]))


if __name__ == "__main__":
    main()
