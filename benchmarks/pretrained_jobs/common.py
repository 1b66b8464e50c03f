"""Reading the data sets, and running `tidnorm distill` with its cost."""

import csv
import gzip
import random
import resource
import time

import torch
from torch.nn import functional as F

from tidnorm._core.huggingface.tokens import runs
from tidnorm.integrations.transformers.distilling import distill_to_folder
from tidnorm.integrations.transformers.loading import load_pretrained
from tidnorm.storage import is_saved_model


def lines(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [line.rstrip("\n") for line in file]


def texts(path):
    """The last column of a CSV file without a header."""
    return [row[-1].replace("\\n", " ").replace("<br />", " ") for row in csv.reader(lines(path))]


def sst2(data, split):
    rows = [line.split("\t") for line in lines(data / f"sst2/{split}.tsv.gz")[1:]]
    return [text for text, _ in rows], torch.tensor([int(label) for _, label in rows])


def some(items, count):
    return random.Random(0).sample(items, count)


def text_file(out, content):
    path = out.with_suffix(".txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(content), encoding="utf-8")
    return path


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"Took {wall:.0f} s, {cpu:.0f} s of CPU time on {torch.get_num_threads()} threads, {memory:.1f} GB")
    return result


def teacher_and_student(name, inputs, out, options, modality="text"):
    """`inputs` is lines of text, or a path."""
    if not is_saved_model(out):
        path = text_file(out, inputs) if modality == "text" else inputs
        print(timed(lambda: distill_to_folder(name, modality, path, out, print, {}, **options)))
    return load_pretrained(name), load_pretrained(out)


def encoded(tokenizer, content, tokens=1024, length=512):
    """Batches of like length, each with the indices of its texts."""
    ids = tokenizer(content, truncation=True, max_length=length)["input_ids"]
    for run in runs(range(len(ids)), lambda i: len(ids[i]), tokens):
        yield run, tokenizer.pad({"input_ids": [ids[i] for i in run]}, return_tensors="pt")


@torch.no_grad()
def outputs(pretrained, content, read):
    order, parts = [], []
    for run, batch in encoded(pretrained.processor, content):
        order += run
        parts.append(read(pretrained.model(**batch), batch))
    return torch.cat(parts)[torch.tensor(order).argsort()]


def classes(output, _):
    return output.logits.argmax(-1)


def mean_pooled(output, batch):
    return (output.last_hidden_state * batch["attention_mask"][..., None]).sum(1)


def percent(matches):
    return f"{100 * matches.float().mean():.2f}"


def divergences(ours, theirs):
    return F.kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), reduction="none", log_target=True).sum(-1)
