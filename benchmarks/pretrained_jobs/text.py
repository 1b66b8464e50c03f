"""Models of single texts."""

import argparse
import copy
import inspect
import random

import torch
from seqscore.encoding import get_encoding
from seqscore.scoring import score_label_sequences
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tidnorm
from pretrained_jobs.common import (
    classes,
    divergences,
    encoded,
    lines,
    mean_pooled,
    outputs,
    percent,
    some,
    sst2,
    teacher_and_student,
    text_file,
    texts,
    timed,
)
from tidnorm._core.huggingface.tokens import runs
from tidnorm.distill.recipe import default_steps
from tidnorm.integrations.transformers.loading import Pretrained
from tidnorm.integrations.transformers.text import stream_batches
from tidnorm.storage import is_saved_model

PROMPTS = ["The history of the city begins", "Scientists have discovered that", "She opened the door and"]


@torch.no_grad()
def try_odd_text(student, data):
    """Each kind at two tokens, at 64 and at the model's full length, up to 1,024."""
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
    lengths = (2, 64, min(student.max_length, 1024))
    for dtype in (torch.float32, torch.bfloat16):
        model, failed, largest = copy.deepcopy(student.model).to(dtype), [], 0.0
        for kind, text in kinds.items():
            for length in lengths:
                ids = student.processor(
                    text, truncation=True, max_length=length, return_tensors="pt"
                ).input_ids
                size = float(model(input_ids=ids)[0].abs().max())
                failed += [] if size < float("inf") else [f"{kind} at {length}"]
                largest = max(largest, size)
        print(
            f"Odd text, {dtype}: non-finite on {failed or 'none'} of {len(kinds) * 3}; largest {largest:.3g}"
        )


def sentiment(data, out, options):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    both = teacher_and_student(name, sst2(data, "train")[0], out, options)
    sentences, labels = sst2(data, "valid")
    theirs, ours = (outputs(side, sentences, classes) for side in both)
    print(f"SST-2 validation: teacher {percent(theirs == labels)}, student {percent(ours == labels)}")
    print(f"Agreement: {percent(ours == theirs)}")
    theirs, ours = (outputs(side, some(texts(data / "imdb/test.csv.gz"), 200), classes) for side in both)
    print(f"Agreement on 200 IMDB test reviews: {percent(ours == theirs)}")
    try_odd_text(both[1], data)


def embeddings(data, out, options):
    content = [
        *some(sst2(data, "train")[0], 25_000),
        *some(lines(data / "multi30k/train.en.gz"), 10_000),
        *lines(data / "wikitext2/valid.txt.gz"),
        *texts(data / "dbpedia/train.csv.gz"),
        *some(texts(data / "yelp/train.csv.gz"), 2000),
        *lines(data / "iwslt14/train.en.gz")[:25_000],
    ]
    both = teacher_and_student("sentence-transformers/all-MiniLM-L6-v2", content, out, options)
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


def language(data, out, options, name="distilbert/distilgpt2"):
    content = lines(data / "wikitext2/valid.txt.gz") + some(texts(data / "dbpedia/train.csv.gz"), 4000)
    both = teacher_and_student(name, content, out, options)
    tokenizer = both[0].processor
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


def chat(data, out, options):
    language(data, out, options, "HuggingFaceTB/SmolLM2-135M-Instruct")


def entities(data, out, options):
    train, test = (conll(data, split) for split in ("train", "test"))
    both = teacher_and_student("dslim/bert-base-NER", [" ".join(words) for words, _ in train], out, options)
    theirs, ours = (tagged(side, [words for words, _ in test]) for side in both)
    truth = [tags for _, tags in test]
    print(f"CoNLL-2003 test F1: teacher {span_f1(theirs, truth):.2f}, student {span_f1(ours, truth):.2f}")
    print(f"F1 against the teacher's entities: {span_f1(ours, theirs):.2f}")


def conll(data, split):
    blocks = "\n".join(lines(data / f"conll2003/{split}.txt.gz")).split("\n\n")
    rows = (
        [row.split() for row in block.splitlines() if row and "-DOCSTART-" not in row] for block in blocks
    )
    return [([row[0] for row in block], [row[-1] for row in block]) for block in rows if block]


@torch.no_grad()
def tagged(pretrained, sentences):
    """Each word gets the tag of its first token."""
    tags, names = {}, pretrained.model.config.id2label
    for run in runs(range(len(sentences)), lambda i: len(sentences[i]), 600):
        words = [sentences[i] for i in run]
        batch = pretrained.processor(words, is_split_into_words=True, padding=True, return_tensors="pt")
        for row, (i, best) in enumerate(
            zip(run, pretrained.model(**batch).logits.argmax(-1).tolist(), strict=True)
        ):
            tags[i] = [
                names[best[batch.word_to_tokens(row, word).start]] for word in range(len(sentences[i]))
            ]
    return [tags[i] for i in range(len(sentences))]


def span_f1(ours, truth):
    truth = [get_encoding("BIO").repair_labels(tags, "conlleval") for tags in truth]
    return 100 * score_label_sequences(ours, truth, "BIO", repair="conlleval")[0].f1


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


def finetune(data, out, options, examples=6000, seeds=3):
    name = "distilbert/distilbert-base-uncased"
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    teacher = AutoModelForSequenceClassification.from_pretrained(name)
    (sentences, labels), (valid, truth) = sst2(data, "train"), sst2(data, "valid")
    if not is_saved_model(out):
        batches = stream_batches(
            Pretrained(teacher, tokenizer), text_file(out, sentences), default_steps(teacher)
        )
        student = timed(
            lambda: tidnorm.distill(teacher, batches, checkpoint=out.with_suffix(".checkpoint"), **options)
        )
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
