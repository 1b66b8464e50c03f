"""What `convert` costs, and what routing the mask adds to a step: python benchmarks/conversion.py"""

import copy
import time

import torch
from timing import hardware, keep_freed_memory, print_table, wall_times
from transformers import BertConfig, BertForSequenceClassification

from tidnorm import convert
from tidnorm.layers import Norm
from tidnorm.masks import routers

STEPS = 10**6


def bert(width, layers):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 4 * width}
    return BertForSequenceClassification(BertConfig(num_attention_heads=max(2, width // 64), **sizes))


class FixedMask:
    def __init__(self, real):
        self.real = real

    def __call__(self, x):
        return self.real

    def watch(self, y):
        pass


def with_fixed_mask(model, real):
    """The same layers, handed their mask at no cost."""
    model = copy.deepcopy(model)
    routers(model)[0].remove(model)
    for layer in model.modules():
        if isinstance(layer, Norm):
            layer.mask_source = FixedMask(real)
    return model


def main():
    keep_freed_memory()
    torch.manual_seed(0)
    print(hardware("cpu"), end="\n\n")
    rows = []
    for width, layers in [(256, 4), (768, 12)]:
        model = bert(width, layers)
        start = time.perf_counter()
        convert(model, total_steps=STEPS)
        rows.append([f"{layers} x {width}", f"{time.perf_counter() - start:.2f} s"])
    print_table(["BERT", "convert"], rows)

    rows = []
    for width, sequences, length in [(32, 4, 8), (256, 16, 64)]:
        real = torch.arange(length) < torch.randint(length // 2, length + 1, (sequences, 1))
        batch = {"input_ids": torch.randint(1000, real.shape), "attention_mask": real.long()}
        model = bert(width, 4)
        model.resize_token_embeddings(1000)
        models = {"routed": convert(model, total_steps=STEPS), "fixed": with_fixed_mask(model, real)}
        jobs = {name: lambda m=m, b=batch: m(**b).logits.sum().backward() for name, m in models.items()}
        times = wall_times(jobs, "cpu", seconds=6, rounds=21)
        ratio = times["routed"] / times["fixed"]
        rows.append(
            [f"4 x {width}", f"{sequences} x {length}", f"{times['fixed'] / 1e3:.1f} ms", f"{ratio:.3f}x"]
        )
    print_table(["BERT", "Tokens", "Forward and backward, mask given", "With routing"], rows)


if __name__ == "__main__":
    main()
