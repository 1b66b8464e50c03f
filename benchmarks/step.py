"""A whole training step beside its LayerNorm twin: python benchmarks/step.py

Forward, backward and AdamW on padded batches: in float32 on the CPU, and under bfloat16 autocast and
torch.compile on a GPU.
"""

import argparse
from contextlib import ExitStack

import torch
from timing import hardware, keep_freed_memory, kernel_times, print_table, wall_times
from torch.nn import functional as F

import tidnorm
from tidnorm.experiments.models import build_model
from tidnorm.experiments.presets import settings_for

VOCABULARY, CLASSES, STEPS = 8000, 9, 10**6
SHAPES = {"cpu": {"ours": (32, 48), "bert": (8, 96)}, "cuda": {"ours": (256, 128), "bert": (64, 256)}}


def ours(norm):
    options = {"width": 256, "layers": 4, "heads": 4, "feedforward": 1024, "steps": STEPS}
    return build_model(settings_for("tag", norm=norm, **options), VOCABULARY, CLASSES), lambda logits: logits


def bert(norm):
    """Four layers of BERT-base."""
    from transformers import BertConfig, BertForTokenClassification

    model = BertForTokenClassification(
        BertConfig(vocab_size=VOCABULARY, num_hidden_layers=4, num_labels=CLASSES)
    )
    if norm != "ln":
        tidnorm.convert(model, norm, **({"total_steps": STEPS} if norm == "balanced" else {}))
    return model, lambda output: output.logits


def training_step(name, norm, options, stack):
    torch.manual_seed(0)
    device, (batch, length) = options.device, SHAPES[options.device][name]
    norm, _, monitored = norm.partition("+")
    model, logits_of = {"ours": ours, "bert": bert}[name](norm)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-5, fused=True)
    tokens = torch.randint(4, VOCABULARY, (batch, length), device=device)
    mask = (
        torch.arange(length, device=device)
        < torch.linspace(0.56 * length, length, batch, device=device)[:, None]
    )
    labels = torch.where(mask, tokens % CLASSES, -100)
    forward = model if options.mode == "eager" else torch.compile(model, fullgraph=True, mode=options.mode)
    if monitored:
        stack.enter_context(tidnorm.Monitor(model))

    def step():
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = F.cross_entropy(logits_of(forward(tokens, mask)).flatten(0, 1), labels.flatten())
        (loss + tidnorm.penalty(model) if norm == "rbn" else loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--mode", help="eager, or a mode of torch.compile")
    parser.add_argument("--models", default="ours,bert")
    parser.add_argument("--norms", default="ln,balanced,rbn,balanced+monitor")
    parser.add_argument("--seconds", type=float, default=2.0, help="per model and norm")
    options = parser.parse_args()
    options.mode = options.mode or ("default" if options.device == "cuda" else "eager")
    keep_freed_memory()

    norms, rows = options.norms.split(","), []
    for name in options.models.split(","):
        torch.compiler.reset()
        with ExitStack() as stack:
            steps = {norm: training_step(name, norm, options, stack) for norm in norms}
            clocks = {"wall": wall_times(steps, options.device, options.seconds, rounds=11)}
            if options.device == "cuda":
                clocks["device"] = {norm: kernel_times(step).total() for norm, step in steps.items()}
        shape = "x".join(map(str, SHAPES[options.device][name]))
        for clock, times in clocks.items():
            ratios = [f"{times[norm] / times[norms[0]]:.3f}x" for norm in norms[1:]]
            rows.append([name, shape, clock, f"{times[norms[0]] / 1000:.1f}", *ratios])
    print(f"{hardware(options.device)}, {options.mode}. A ratio is a step's time over the first column's.\n")
    print_table(["model", "batch", "time", f"{norms[0]}, ms", *norms[1:]], rows)


if __name__ == "__main__":
    main()
