"""What `diagnose` costs, and what `Monitor` adds on stock norms: python benchmarks/diagnosis.py"""

import argparse
import time
from itertools import pairwise

import torch
from timing import hardware, keep_freed_memory, print_table, wall_times
from torch import nn

import tidnorm
from tidnorm._core.batches import call
from tidnorm.experiments.models import build_model
from tidnorm.experiments.presets import settings_for

VOCABULARY = 8000


def convnet():
    widths = [3, 32, 32, 64, 64, 128, 128, 256, 256]
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2 if b == 2 * a else 1, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in pairwise(widths)
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    return model, lambda: torch.randn(16, 3, 32, 32)


def perceptron():
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*blocks, nn.Linear(256, 10)), lambda: torch.randn(256, 256)


def transformer(task, width):
    settings = settings_for(task, norm="bn", width=width, layers=3, heads=4, feedforward=4 * width)
    mask = torch.arange(32) < torch.linspace(16, 32, 32)[:, None]
    return build_model(settings, VOCABULARY, 9), lambda: (torch.randint(4, VOCABULARY, mask.shape), mask)


MODELS = {
    "Convolutional, 8 stock norms": convnet,
    "Perceptron, 4 stock norms": perceptron,
    "Tagger, width 256": lambda: transformer("tag", 256),
    "Tagger, width 64": lambda: transformer("tag", 64),
    "Language model, width 128": lambda: transformer("lm", 128),
}


def diagnosis_row(name, count):
    model, draw = MODELS[name]()
    batches = [draw() for _ in range(count)]
    tidnorm.recalibrate(model.eval(), batches)

    @torch.no_grad()
    def plain():
        for batch in batches:
            call(model, batch)

    jobs = {"plain": plain, "quick": lambda: tidnorm.diagnose(model, batches, experiments=False)}
    times = wall_times(jobs, "cpu", seconds=0.5, rounds=3)
    start = time.perf_counter()
    tidnorm.diagnose(model, batches)
    full = 1e6 * (time.perf_counter() - start)
    ratios = (f"{taken / times['plain']:.1f}x" for taken in (times["quick"], full))
    return [name, str(count), f"{times['plain'] / 1e3:.0f} ms", *ratios]


def monitor_row(name):
    model, draw = MODELS[name]()
    batch, optimizer = draw(), torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def steps():
        for _ in range(25):
            call(model, batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def monitored():
        with tidnorm.Monitor(model):
            steps()

    times = wall_times({"plain": steps, "monitored": monitored}, "cpu", seconds=3, rounds=11)
    return [name, f"{times['plain'] / 25e3:.1f} ms", f"{times['monitored'] / times['plain'] - 1:+.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[8])
    counts = parser.parse_args().batches
    keep_freed_memory()
    torch.manual_seed(0)
    print(hardware("cpu"), end="\n\n")
    rows = [diagnosis_row(name, count) for name in MODELS for count in counts]
    print_table(["Model", "Batches", "Plain pass", "Without experiments", "With them"], rows)
    print_table(["Model", "Step", "Monitor"], [monitor_row(name) for name in MODELS if "stock" in name])


if __name__ == "__main__":
    main()
