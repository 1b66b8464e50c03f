"""The Triton kernels compile for an H100. It needs Triton, but no GPU."""

from types import SimpleNamespace

import pytest
import torch
from support.backends import INTERPRETED
from support.oracle import random_batch, random_layer, step

from tidnorm.kernels import dispatch

triton = pytest.importorskip("triton")


@pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="stands in for a GPU's driver")
@pytest.mark.parametrize(
    ("kind", "width", "dtype", "options"),
    [
        ("balanced", 1024, torch.bfloat16, {}),
        ("rbn", 333, torch.float32, {"affine": False}),
        ("unscheduled", 1, torch.float16, {"bias": False}),
    ],
)
def test_kernels_compile_for_sm_90(kind, width, dtype, options, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from tidnorm.kernels import gpu

    target, binaries = GPUTarget("cuda", 90, 32), []
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )

    def build(plan, programs, tensors, numbers, *constants):
        kernel = plan.kernel.warmup(*tensors, *numbers, *constants, grid=(1,), num_warps=plan.warps)
        binaries.append(kernel.asm["cubin"])

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(gpu._Plan, "launch", build)
    monkeypatch.setattr(dispatch, "backend_for", lambda *_: gpu)
    step(random_layer(kind, width, **options), *random_batch((4, 9, width), dtype=dtype))
    assert [binary[:4] for binary in binaries] == [b"\x7fELF"] * 4
