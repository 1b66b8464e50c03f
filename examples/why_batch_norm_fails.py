"""Why batch normalization fails on sequences, beside LayerNorm. Runs in a few seconds.

A batch norm trains on each batch's statistics and is deployed on their running average. Each experiment
prints the gap: how far the two outputs are apart on real tokens. LayerNorm has no such two modes.
"""

import torch
from torch import nn

import tidnorm

CHANNELS, BATCHES = 32, 200


def gap(norm, draw_batch, *, masked=False):
    """Train the running statistics on many batches, then compare the two modes on new ones."""

    def run(x, real):
        if isinstance(norm, nn.BatchNorm1d):
            return norm(x.mT).mT
        return norm(x, real) if masked else norm(x)

    errors = []
    for index in range(BATCHES):
        x, real = draw_batch()
        norm.eval()
        deployed = run(x, real).detach()[real]
        norm.train()
        trained = run(x, real)[real]
        trained.sum().backward()  # tidnorm's layers update their statistics in the backward pass.
        if index >= BATCHES // 2:
            errors.append((trained.detach() - deployed).norm() / deployed.norm())
    return torch.stack(errors).mean().item()


def alike(sequences=64, length=32):
    return torch.randn(sequences, length, CHANNELS) + 2, torch.ones(sequences, length, dtype=torch.bool)


def four_unlike_sequences():
    x, real = alike(sequences=4)
    return x * (0.5 + 2 * torch.rand(4, 1, 1)) + 2 * torch.randn(4, 1, CHANNELS), real


def padded():
    x, _ = alike()
    longest = torch.randint(4, 33, ()).item()
    real = torch.arange(32) < torch.randint(1, longest + 1, (64, 1))
    return x * real[..., None], real


def small():
    return alike(sequences=2, length=4)


def main():
    torch.manual_seed(0)
    experiments = {
        "64 sequences, all alike": alike,
        "4 sequences of different scale and offset": four_unlike_sequences,
        "padding that varies from batch to batch": padded,
        "batches of 8 tokens": small,
    }
    print(f"{'Gap between training and eval mode':44}{'BatchNorm1d':>12}{'masked BN':>12}{'LayerNorm':>12}")
    for title, draw_batch in experiments.items():
        gaps = (
            gap(nn.BatchNorm1d(CHANNELS, momentum=0.05), draw_batch),
            gap(tidnorm.MaskedBatchNorm(CHANNELS), draw_batch, masked=True),
            gap(nn.LayerNorm(CHANNELS), draw_batch),
        )
        print(f"{title:44}" + "".join(f"{value:12.1%}" for value in gaps))
    print(
        "\nA mask removes the gap that padding causes, and no other. Balanced BN closes the rest during\n"
        "training: it pulls the batches' statistics together, and finishes on the running ones."
    )


if __name__ == "__main__":
    main()
