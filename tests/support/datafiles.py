"""Small data files, written as people save them."""

import csv
import gzip
import io
import random

WORDS = {"pos": ["good", "great", "café", "fine"], "neg": ["bad", "dull", "naïve", "poor"]}


def reviews(count=40, seed=0):
    """Distinct texts, some with commas and quotes, and their labels."""
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        label = ["pos", "neg"][index % 2]
        text = " ".join(rng.choices(WORDS[label], k=rng.randint(2, 6))) + f" film {seed}-{index}"
        rows.append((rng.choice(["{}", "{}, really", '"{}" they said', "{}; yes"]).format(text), label))
    return rows


def delimited(rows, **options):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n"} | options).writerows(rows)
    return output.getvalue()


def save(path, content):
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def everything(dataset):
    return sorted([*dataset.train, *dataset.valid, *dataset.test])
