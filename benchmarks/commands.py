"""Wall time and peak memory of each command, at a usual size of its input and at ten times that.

    python benchmarks/commands.py

The inputs are generated. Models are tiny and train for a few steps, so that the cost of the input shows.
Each figure is of a whole process, imports included. Needs the transformers and onnx extras, and Linux.
"""

import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reading import WORDS, make_csv, make_text

TRAINING = ["--norms", "balanced", "--steps", "20"]


def make_models():
    """The saved models that the commands start from. Training them also compiles the kernels."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    from tidnorm.cli import app

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    make_csv(Path(), 500)
    for layers in (1, 10):
        Path("layers.toml").write_text(f"layers = {layers}")
        options = ["--norms", "bn", "--steps", "5", "--config", "layers.toml", "--out", f"layers-{layers}"]
        app(["compare", "train.csv", *options], standalone_mode=False)

    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained("bert")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained("bert")


def saved_model(layers=1):
    return f"layers-{layers}/models/bn-post-0"


def compare(folder, rows):
    make_csv(folder, rows)
    return [folder / "train.csv", *TRAINING, "--out", folder / "out"]


def predict(folder, lines):
    make_text(folder, lines)
    return [saved_model(), folder / "train.txt"]


def diagnose(folder, rows):
    make_csv(folder, rows)
    return [saved_model(), folder / "train.csv", "--html", folder / "page.html"]


def export(folder, layers):
    return [saved_model(layers), folder / "model.onnx"]


def study(folder, runs):
    (folder / "study.toml").write_text(f'data = "train.csv"\nseeds = {runs // 4}\nsteps = 5\nlayers = 1')
    return [folder / "study.toml", "--data", ".", "--out", folder / "out"]


def distill(folder, lines):
    make_text(folder, lines)
    return ["bert", "--text", folder / "train.txt", "--steps", "10", "--out", folder / "out"]


CASES = [
    (compare, 10_000, "rows"),
    (predict, 5_000, "lines"),
    (diagnose, 10_000, "rows"),
    (export, 1, "layer"),
    (study, 4, "runs"),
    (distill, 20_000, "lines"),
]


def measure(command, size):
    """Seconds, and the peak megabytes of the command's largest process."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-m", "tidnorm", command.__name__, *command(Path(folder), size)]
        start = time.perf_counter()
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            errors = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"tidnorm {command.__name__} failed:\n{errors.decode()}")
    return seconds, usage.ru_maxrss / 1024


def main():
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # In a process of its own, since a child's peak memory starts at its parent's.
        making = multiprocessing.get_context("spawn").Process(target=make_models)
        making.start()
        making.join()
        if making.exitcode:
            sys.exit("The models could not be made.")
        print("| Command | 1x | Seconds at 1x | At 10x | MB at 1x | At 10x |")
        print("| --- | --- | --: | --: | --: | --: |")
        for command, size, unit in CASES:
            (small, low), (large, high) = measure(command, size), measure(command, 10 * size)
            figures = f"{small:.1f} | {large:.1f} | {low:.0f} | {high:.0f}"
            print(f"| `{command.__name__}` | {size:,} {unit} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
