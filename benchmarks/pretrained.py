"""Distil a pretrained model with the defaults, fold it, and compare it with its teacher on unseen text.

    python benchmarks/pretrained.py {sentiment,embeddings,language,finetune} DATA OUT

DATA holds the folders sst2, imdb, wikitext2, dbpedia, yelp, ag_news, multi30k and thucnews. The model is
kept in OUT: a second call resumes it, or only evaluates it.
"""

import argparse
import copy
import csv
import gzip
import inspect
import random
import time
from pathlib import Path

import torch
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tidnorm
from tidnorm._core.huggingface.tokens import runs
from tidnorm.distill.recipe import default_steps
from tidnorm.integrations.transformers.distilling import distill_to_folder
from tidnorm.integrations.transformers.loading import Pretrained, load_pretrained
from tidnorm.integrations.transformers.text import stream_batches
from tidnorm.storage import is_saved_model

PROMPTS = ["The history of the city begins", "Scientists have discovered that", "She opened the door and"]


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
    print(f"Distilling took {wall:.0f} s, {cpu:.0f} s of CPU time on {torch.get_num_threads()} threads")
    return result


def teacher_and_student(name, content, out):
    if not is_saved_model(out):
        text = text_file(out, content)
        print(timed(lambda: distill_to_folder(name, text, out, steps=None, tolerance=0.5, folding={})))
    return load_pretrained(name), load_pretrained(out)


def encoded(tokenizer, content, tokens=1024, length=512):
    """Batches of like length, each with the indices of its texts."""
    ids = tokenizer(content, truncation=True, max_length=length)["input_ids"]
    for run in runs(range(len(ids)), lambda i: len(ids[i]), tokens):
        yield run, tokenizer.pad({"input_ids": [ids[i] for i in run]}, return_tensors="pt")


@torch.no_grad()
def outputs(pretrained, content, read):
    order, parts = [], []
    for run, batch in encoded(pretrained.tokenizer, content):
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


@torch.no_grad()
def try_odd_text(student, data):
    """Each kind at two tokens, at 64 and at the model's full length."""
    kinds = {
        "long": " ".join(texts(data / "imdb/test.csv.gz")[:20]),
        "one word": "the " * 2000,
        "one mark": ". " * 2000,
        "one phrase": "it is what it is, " * 500,
        "German": " ".join(lines(data / "multi30k/test.de.gz")[:200]),
        "Chinese": "".join(texts(data / "thucnews/test.csv.gz")[:200]),
        "code": inspect.getsource(argparse)[:10_000],
        "numbers": " ".join(str(7**n % 10_007) for n in range(1000)),
    }
    lengths = (2, 64, student.max_length)
    for dtype in (torch.float32, torch.bfloat16):
        model, failed, largest = copy.deepcopy(student.model).to(dtype), [], 0.0
        for kind, text in kinds.items():
            for length in lengths:
                ids = student.tokenizer(
                    text, truncation=True, max_length=length, return_tensors="pt"
                ).input_ids
                size = float(model(input_ids=ids)[0].abs().max())
                failed += [] if size < float("inf") else [f"{kind} at {length}"]
                largest = max(largest, size)
        print(
            f"Odd text, {dtype}: non-finite on {failed or 'none'} of {len(kinds) * 3}; largest {largest:.3g}"
        )


def sentiment(data, out):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    both = teacher_and_student(name, sst2(data, "train")[0], out)
    sentences, labels = sst2(data, "valid")
    theirs, ours = (outputs(side, sentences, classes) for side in both)
    print(f"SST-2 validation: teacher {percent(theirs == labels)}, student {percent(ours == labels)}")
    print(f"Agreement: {percent(ours == theirs)}")
    theirs, ours = (outputs(side, some(texts(data / "imdb/test.csv.gz"), 200), classes) for side in both)
    print(f"Agreement on 200 IMDB test reviews: {percent(ours == theirs)}")
    try_odd_text(both[1], data)


def embeddings(data, out):
    content = [
        *some(sst2(data, "train")[0], 25_000),
        *some(lines(data / "multi30k/train.en.gz"), 10_000),
        *lines(data / "wikitext2/valid.txt.gz"),
        *texts(data / "dbpedia/train.csv.gz"),
        *some(texts(data / "yelp/train.csv.gz"), 2000),
        *lines(data / "iwslt14/train.en.gz")[:25_000],
    ]
    both = teacher_and_student("sentence-transformers/all-MiniLM-L6-v2", content, out)
    tests = {
        "SST-2 validation": sst2(data, "valid")[0],
        "Multi30k test": some(lines(data / "multi30k/test.en.gz"), 500),
        "DBPedia test": some(texts(data / "dbpedia/test.csv.gz"), 300),
        "WikiText-2 test": some(
            [line for line in lines(data / "wikitext2/test.txt.gz") if line.strip()], 200
        ),
        "AG News, a domain left out": some(texts(data / "ag_news/test.csv.gz"), 300),
    }
    for title, sentences in tests.items():
        cosines = F.cosine_similarity(*(outputs(side, sentences, mean_pooled) for side in both))
        print(f"{title}: cosine, mean {cosines.mean():.4f}, worst {cosines.min():.4f}")
    try_odd_text(both[1], data)


def language(data, out):
    content = lines(data / "wikitext2/valid.txt.gz") + some(texts(data / "dbpedia/train.csv.gz"), 4000)
    both = teacher_and_student("distilbert/distilgpt2", content, out)
    tokenizer = both[0].tokenizer
    ids = torch.tensor(tokenizer("\n".join(lines(data / "wikitext2/test.txt.gz")), verbose=False).input_ids)
    for length, count in ((128, 64), (1024, 12)):
        with torch.no_grad():
            windows = some(ids.split(length)[:-1], count)
            logits = ([side.model(window[None]).logits[0] for side in reversed(both)] for window in windows)
            kl = torch.stack([divergences(*pair) for pair in logits])
        print(f"WikiText-2 test, {count} x {length} tokens: KL {kl.mean():.4f}, worst {kl.mean(1).max():.4f}")
    for prompt in PROMPTS:
        for title, side in zip(("teacher", "student"), both, strict=True):
            torch.manual_seed(0)
            sampling = {"do_sample": True, "top_k": 20, "pad_token_id": tokenizer.eos_token_id}
            output = side.model.generate(
                **tokenizer(prompt, return_tensors="pt"), max_new_tokens=40, **sampling
            )
            print(f"{title}: {tokenizer.decode(output[0])!r}")
    try_odd_text(both[1], data)


def fine_tuned(model, tokenizer, sentences, labels, seed):
    """One epoch of AdamW, with dropout."""
    torch.manual_seed(seed)
    model = copy.deepcopy(model).train()
    batches = list(encoded(tokenizer, sentences, tokens=400))
    random.Random(seed).shuffle(batches)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-5, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-5, len(batches), pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    for run, batch in batches:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch, labels=labels[run]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


def finetune(data, out, examples=6000, seeds=3):
    name = "distilbert/distilbert-base-uncased"
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    teacher = AutoModelForSequenceClassification.from_pretrained(name)
    (sentences, labels), (valid, truth) = sst2(data, "train"), sst2(data, "valid")
    if not is_saved_model(out):
        batches = stream_batches(
            Pretrained(teacher, tokenizer), text_file(out, sentences), default_steps(teacher)
        )
        student = timed(lambda: tidnorm.distill(teacher, batches, checkpoint=out.with_suffix(".checkpoint")))
        print(tidnorm.distill_report(student))
        tidnorm.save(student, out)
    part = some(range(len(sentences)), examples)
    for seed in range(seeds):
        for title, model in (("LayerNorm", teacher), ("distilled", tidnorm.load(out))):
            model = fine_tuned(model, tokenizer, [sentences[i] for i in part], labels[part], seed)
            if title == "distilled":
                model = tidnorm.fold(model, tokenizer(valid[:4], padding=True, return_tensors="pt"))
            tuned = Pretrained(model, tokenizer)
            print(f"Seed {seed}, {title}: {percent(outputs(tuned, valid, classes) == truth)}")
    try_odd_text(tuned, data)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (sentiment, embeddings, language, finetune)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments.data, arguments.out)
