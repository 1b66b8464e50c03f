"""No verb leaves a trace in the model that it looks at."""

import copy

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from torch.ao.quantization import FakeQuantize

import tidnorm
from tidnorm._core.isolation import isolated


def model_with(norm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(), norm, nn.Linear(8, 3))


VERBS = {
    "diagnose": (nn.BatchNorm1d, tidnorm.diagnose),
    "fold": (nn.BatchNorm1d, lambda model, batches: tidnorm.fold(model, batches[0])),
    "distill": (nn.LayerNorm, lambda *args: tidnorm.distill(*args, steps=2, tolerance=9, progress=False)),
}


@pytest.mark.parametrize("verb", VERBS)
def test_observers_modes_and_the_random_state_stay(verb):
    norm, run = VERBS[verb]
    model, batches = model_with(norm(8)).insert(0, FakeQuantize()), list(torch.randn(4, 32, 8))
    model[2].eval()
    state, draws = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    run(model, batches)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model] == [True, True, False, True, True]
    assert torch.get_rng_state().equal(draws)


def test_accelerates_mixed_precision_is_lifted_and_comes_back_after_an_error():
    model, x = model_with(nn.LayerNorm(8)).eval(), torch.randn(4, 8)
    exact = model(x)
    model._original_forward = model.forward
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    rounded = model(x)
    with pytest.raises(KeyError), isolated(model):
        assert model(x).equal(exact)
        raise KeyError
    assert model(x).equal(rounded) and not rounded.equal(exact)
