"""What happens on a torch or a Triton that has dropped a private API."""

from types import SimpleNamespace

import pytest

from tidnorm import TidnormError
from tidnorm._core import internals


@pytest.mark.parametrize("path", ["torch._C:_gone", "torch._gone:function"])
def test_a_missing_api_falls_back_or_says_what_needed_it(path):
    assert internals.private(path, fallback=len) is len
    missing = internals.private(path, "to count")
    with pytest.raises(TidnormError, match=r"lacks torch\..*_gone.*needs to count"):
        missing()


def test_every_private_api_is_there_today():
    assert "missing" not in [getattr(item, "__name__", "") for item in vars(internals).values()]


def test_a_launcher_that_takes_other_arguments_is_not_used(monkeypatch):
    monkeypatch.setattr(internals, "_gpu_stream", lambda gpu: 0)
    launches, parts = [], {"function": 1, "packed_metadata": 2}
    assert internals.relaunch(SimpleNamespace(run=lambda *all: launches.append(all), **parts), (3, 4), 0, "x")
    assert launches == [(3, 4, 1, 0, 1, 2, None, None, None, "x")]
    assert not internals.relaunch(SimpleNamespace(run=lambda grid: None, **parts), (3, 4), 0)
    assert not internals.relaunch(SimpleNamespace(), (3, 4), 0)
