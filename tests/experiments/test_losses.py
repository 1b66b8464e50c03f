import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tidnorm.experiments.examples import IGNORED
from tidnorm.experiments.losses import head_cross_entropy


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_the_chunked_head_has_the_loss_and_gradients_of_cross_entropy(device, smoothing):
    torch.manual_seed(0)
    head = torch.nn.Linear(4, 20_000, dtype=torch.float64, device=device)  # Three chunks on a CPU.
    hidden = torch.randn(10, 16, 4, dtype=torch.float64, device=device, requires_grad=True)
    labels = torch.randint(20_000, (10, 16), device=device)
    labels[:5, 12:] = IGNORED
    logits, inputs = head(hidden).flatten(0, 1), [hidden, head.weight, head.bias]
    expected = F.cross_entropy(logits, labels.flatten(), reduction="sum", label_smoothing=smoothing)

    smoothed, plain = head_cross_entropy(hidden, head, labels, smoothing)
    assert_close(smoothed, expected)
    assert_close(plain, F.cross_entropy(logits, labels.flatten(), reduction="sum"))
    assert_close(torch.autograd.grad(3 * smoothed, inputs), torch.autograd.grad(3 * expected, inputs))
