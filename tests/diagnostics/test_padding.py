import math

import pytest
import torch

from tidnorm.diagnostics.padding import find_masks, fit, fit_strided

LENGTHS = torch.tensor([7, 2, 5])
REAL = torch.arange(7) < LENGTHS[:, None]
IDS = torch.arange(1, 22).view(3, 7)
FRAMES = torch.ones(3, 7, 4)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    "tensors",
    [
        lambda real: {"input_ids": IDS, "attention_mask": real.long(), "token_type_ids": (IDS > 9).long()},
        lambda real: {"src": FRAMES, "src_key_padding_mask": ~real},
        lambda real: {"x": FRAMES, "keep": real},
        lambda real: {"x": FRAMES, "mask": ~real},
        lambda real: {"x": FRAMES, "mask": real.T},
        lambda real: {"x": FRAMES, "mask": real[..., None].float()},
        lambda real: {"x": FRAMES, "attention_mask": torch.where(real, 0, -math.inf)[:, None, None]},
        lambda real: {"loss_mask": IDS > 9, "attention_mask": real},
        lambda real: {"tokens": IDS * real},
        lambda real: {"tokens": IDS.masked_fill(~real, 99)},
        lambda real: {"x": FRAMES * real[..., None]},
        lambda real: {"x": (FRAMES * real[..., None]).transpose(1, 2)},
    ],
)
def test_every_convention_gives_the_real_tokens(tensors, left):
    real = REAL.flip(1) if left else REAL
    (mask,) = find_masks(tensors(real), pad_ids=[]).values()
    assert torch.equal(mask, real)


def test_lengths_give_the_real_tokens():
    assert torch.equal(find_masks({"x": FRAMES, "lengths": LENGTHS}, [])["lengths"], REAL)


@pytest.mark.parametrize(
    "tensors",
    [
        {"tokens": IDS.index_fill(1, torch.tensor(6), 50)},  # A closing token.
        {"tokens": IDS % 4},  # The padding id inside the text.
        {"x": FRAMES, "mask": torch.ones(7, 7, dtype=torch.bool).triu(1)},  # A causal mask.
        {"images": torch.zeros(3, 1, 7, 7)},
        {"x": torch.randn(3, 7, 4, generator=torch.Generator().manual_seed(0)).relu()},
    ],
)
def test_look_alikes_are_not_padding(tensors):
    assert all(mask.all() for mask in find_masks(tensors, pad_ids=[0]).values())


def test_a_mask_is_laid_over_each_layout():
    assert torch.equal(fit(REAL, torch.Size([21]), sequence_first=False), REAL.flatten())
    assert torch.equal(fit(REAL, torch.Size([7, 3]), sequence_first=False), REAL.T)
    assert torch.equal(fit(REAL[:, :3], torch.Size([3, 3]), sequence_first=True), REAL[:, :3].T)
    assert torch.equal(fit(REAL, torch.Size([3, 5, 7]), sequence_first=False)[:, 4], REAL)
    assert fit(REAL, torch.Size([3]), sequence_first=False) is None
    assert fit_strided(REAL, torch.Size([3, 4])).sum(1).tolist() == [4, 2, 3]
