"""Time and peak memory of each reader and report, at a usual size and at ten times that.

    python benchmarks/reading.py

The inputs are generated. Every measurement has a new process, and leaves out the time and memory of imports.
"""

import csv
import io
import json
import multiprocessing
import random
import tarfile
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from tidnorm.experiments.readers import read_dataset
from tidnorm.experiments.reports.comparison import write_report
from tidnorm.experiments.reports.outcomes import Study
from tidnorm.experiments.reports.study import write_study
from tidnorm.formats import read_lines

NORMS = ["ln", "bn", "rbn", "balanced"]
WORDS = [f"w{n}" for n in range(20_000)]


def texts(count):
    return (" ".join(random.choices(WORDS, k=20)) for _ in range(count))


def make_csv(folder, count):
    with (folder / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("text", "label"), *((text, random.choice("xyz")) for text in texts(count))]
        )


def make_json(folder, count):
    lines = (json.dumps({"text": text, "label": random.choice("xyz")}) for text in texts(count))
    (folder / "train.jsonl").write_text("\n".join(lines))


def make_conll(folder, count):
    tags = ["O", "O", "O", "I-PER", "I-LOC"]
    sentences = ("".join(f"{word} {random.choice(tags)}\n" for word in text.split()) for text in texts(count))
    (folder / "train.txt").write_text("\n".join(sentences))


def make_text(folder, count, names=("train.txt",)):
    for name in names:
        (folder / name).write_text("\n".join(texts(count)))


def make_parallel(folder, count):
    make_text(folder, count, ["train.de", "train.en"])


def make_pictures(folder, count):
    Image.frombytes("RGB", (32, 32), random.randbytes(3072)).save(picture := io.BytesIO(), "JPEG")
    with tarfile.open(folder / "train.tar", "w") as archive:
        for n in range(count):
            member = tarfile.TarInfo(f"train/{n % 10}/{n}.jpg")
            member.size = len(picture.getvalue())
            archive.addfile(member, io.BytesIO(picture.getvalue()))


def make_runs(folder, count):
    def run(norm, seed):
        figures = {key: random.random() for key in ("mean_tid", "var_tid", "gap", "seconds")}
        curves = {
            key: [random.random() + 1 for _ in range(20)] for key in ("train_loss", "valid_loss", *figures)
        }
        return figures | {
            **{
                "norm": norm,
                "placement": "post",
                "seed": seed,
                "status": "done",
                "metric": "F1",
                "split": "test",
            },
            **{"score": random.gauss(70, 1), "steps": 20, "curves": curves | {"step": list(range(20))}},
            "layers": dict.fromkeys("abcdef", figures),
        }

    (folder / "runs.json").write_text(json.dumps([run(NORMS[n % 4], n // 4) for n in range(count)]))


DATA = {"name": "toy", "task": "tag", "sizes": {"train": 1, "valid": 1, "test": 1}, "notes": []}


def stream_lines(folder):
    deque(read_lines(folder / "train.txt"), maxlen=0)


def comparison_report(folder):
    write_report(
        {"data": DATA, "runs": json.loads((folder / "runs.json").read_text())}, folder / "report.html"
    )


def study_report(folder):
    runs = dict(enumerate(json.loads((folder / "runs.json").read_text())))
    rows = [
        {
            "where": {"data": f"set {start}", "placement": "post"},
            "cells": {
                norm: [{"choice": {}, "runs": range(start + n, start + 12, 4)}]
                for n, norm in enumerate(NORMS)
            },
        }
        for start in range(0, len(runs), 12)
    ]
    plan = {"title": "toy", "description": "", "plots": ["scores"], "seeds": [0, 1, 2], "rows": rows}
    plan |= {"columns": {norm: {} for norm in NORMS}, "data": {row["where"]["data"]: DATA for row in rows}}
    write_study(Study(plan, runs), folder / "study")


CASES = [
    ("CSV", 25_000, "rows", make_csv, read_dataset),
    ("JSON Lines", 25_000, "rows", make_json, read_dataset),
    ("CoNLL", 15_000, "sentences", make_conll, read_dataset),
    ("Parallel text", 50_000, "pairs", make_parallel, read_dataset),
    ("Plain text", 50_000, "lines", make_text, read_dataset),
    ("Pictures in a tar", 5_000, "JPEGs", make_pictures, read_dataset),
    ("Lines for `predict`", 50_000, "lines", make_text, stream_lines),
    ("Comparison page", 12, "runs", make_runs, comparison_report),
    ("Study tables and page", 240, "runs", make_runs, study_report),
]


def peak_megabytes():
    status = Path("/proc/self/status").read_text()  # Unlike getrusage, not inherited from the parent.
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(work, folder):
    import matplotlib.figure  # noqa: F401

    before, start = peak_megabytes(), time.perf_counter()
    work(folder)
    return time.perf_counter() - start, peak_megabytes() - before


def main():
    random.seed(0)
    print("| Job | 1x | Seconds at 1x | At 10x | MB at 1x | At 10x |\n| --- | --- | --: | --: | --: | --: |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, count, unit, make, work in CASES:
            found = []
            for size in (count, 10 * count):
                with tempfile.TemporaryDirectory() as folder:
                    make(Path(folder), size)
                    found.append(pool.submit(measure, work, Path(folder)).result())
            (small, low), (large, high) = found
            print(f"| {name} | {count:,} {unit} | {small:.2f} | {large:.2f} | {low:.0f} | {high:.0f} |")


if __name__ == "__main__":
    main()
