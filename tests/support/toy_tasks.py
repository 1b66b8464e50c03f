"""A dataset for each task that a very small model learns in a few dozen steps."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from tidnorm.experiments.presets import settings_for
from tidnorm.experiments.tasks import prepare
from tidnorm.formats import Labelled, Pair, Picture, Tagged, split_examples

TASKS = ["tag", "classify", "lm", "translate", "image"]
SMALL = {
    "width": 32,
    "feedforward": 32,
    "heads": 2,
    "layers": 2,
    "steps": 20,
    "batch_size": 16,
    "learning_rate": 0.01,
    "max_length": 24,
    "image_size": 8,
    "device": "cpu",
}
WORDS = ["red", "green", "blue", "black", "white", "pink", "grey", "brown"]
FRENCH = dict(zip(WORDS, ["rouge", "vert", "bleu", "noir", "blanc", "rose", "gris", "brun"], strict=True))


def toy_settings(task, **overrides):
    return settings_for(task, **SMALL | overrides)


def toy_examples(task, count=300):
    draw = random.Random(0)
    examples = []
    for _ in range(count):
        words = draw.choices(WORDS, k=draw.randint(4, 11))
        if task == "tag":  # The tag depends on the word before, so a table of words cannot know it.
            tags = ["B-AFTER" if before in WORDS[:3] else "O" for before in ["", *words[:-1]]]
            examples.append(Tagged(words, tags))
        elif task == "classify":
            label = draw.choice(["cat", "dog"])
            examples.append(Labelled(" ".join([*words, *[{"cat": "purr", "dog": "bark"}[label]] * 3]), label))
        elif task == "lm":
            examples.append(" ".join(WORDS[draw.randrange(5) :]))
        elif task == "translate":
            words = sorted(set(words), key=WORDS.index)
            examples.append(Pair(" ".join(words), " ".join(FRENCH[word] for word in words)))
        else:
            label = draw.choice(["dark", "light"])
            pixels = np.random.default_rng(draw.randrange(10**6)).integers(160, size=(8, 8, 3))
            examples.append(Picture((pixels + 90 * (label == "light")).astype(np.uint8), label))
    return examples


@cache
def toy_data(task):
    return prepare(split_examples("toy", task, toy_examples(task)), toy_settings(task))


def random_model(task, **overrides):
    """A float64 model in eval mode whose norms, like the rest, are far from their initial values."""
    task = replace(toy_data(task).task, settings=toy_settings(task, **overrides))
    torch.manual_seed(0)
    model = task.build_model().double().eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif tensor.is_floating_point():
                tensor.add_(0.15 * torch.randn_like(tensor))
            elif name.endswith("num_batches_tracked"):
                tensor.fill_(1)
    return model, task


def toy_batch(task, rows=6, padding=0):
    examples, rows = toy_data(task).train, np.arange(rows)
    return examples.take(torch.from_numpy(rows), [length + padding for length in examples.longest(rows)])


def write_reviews(path):
    rows = [f"{item.text},{item.label}" for item in toy_examples("classify")]
    path.write_text("\n".join(["text,label", *rows]))
    return path
