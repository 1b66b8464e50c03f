"""Running a test on each back end, and checking that it was the one that ran."""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from tidnorm.kernels import dispatch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(
    not (find_spec("triton") and (torch.cuda.is_available() or INTERPRETED)),
    reason="needs a GPU, or Triton with TRITON_INTERPRET=1",
)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(params=["reference", "cpu", pytest.param("gpu", marks=needs_triton)])
def device(request, monkeypatch):
    """The device on which layers run this back end. The test fails unless the back end is used."""
    backend = import_module(f"tidnorm.kernels.{request.param}")
    if request.param == "reference" or (request.param == "gpu" and INTERPRETED):
        choose = dispatch.backend_for
        monkeypatch.setattr(
            dispatch, "backend_for", lambda x, *rest: backend if x.numel() else choose(x, *rest)
        )
    calls, forward_map = [], backend.forward_map
    monkeypatch.setattr(backend, "forward_map", lambda *args: calls.append(1) or forward_map(*args))
    yield "cuda" if request.param == "gpu" and not INTERPRETED else "cpu"
    assert calls, f"the {request.param} back end did not run"
