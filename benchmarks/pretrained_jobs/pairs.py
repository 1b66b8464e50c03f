"""Models of a question and a passage. Half of XQuAD's articles are distilled on, and half are scored."""

import gzip
import json
import random
import re
import string
from collections import Counter

import torch

from pretrained_jobs.common import lines, some, teacher_and_student, texts
from tidnorm.distill.tasks import ranked_alike
from tidnorm.integrations.transformers.predict import predict

OPENINGS = [
    "What",
    "Who",
    "When did",
    "Where was",
    "Which",
    "How many",
    "What is",
    "In what year did",
    "Why did",
]


def questions(data, half):
    articles = json.loads(gzip.decompress((data / "xquad/en.json.gz").read_bytes()))["data"][half::2]
    return [
        (
            number,
            " ".join(asked["question"].split()),
            " ".join(part["context"].split()),
            asked["answers"][0]["text"],
        )
        for number, article in enumerate(articles)
        for part in article["paragraphs"]
        for asked in part["qas"]
    ]


def with_others(asked, count):
    """Each question with its own passage, and with `count` others in turn from its article and from any."""
    rng, pairs = random.Random(0), []
    for article, question, passage, _ in asked:
        near = [row for row in asked if row[0] == article]
        others = (rng.choice([near, asked][n % 2])[2] for n in range(count))
        pairs += [f"{question}\t{text}" for text in (passage, *others)]
    return pairs


def made_up(data, count, unrelated):
    """XQuAD is small. Here a question is an opening and some words of a passage, less the answer."""
    rng = random.Random(0)
    passages = [line for line in lines(data / "wikitext2/valid.txt.gz") if 300 < len(line) < 1100]
    passages = [re.sub(r" @(.)@ | (?=[,.;:)'])|(?<=\() |<unk> ?", r"\1", text) for text in passages]
    passages += some(texts(data / "dbpedia/train.csv.gz"), 2000)
    passages += [text for text in some(texts(data / "ag_news/test.csv.gz"), 2000) if len(text) > 150]
    pairs = []
    for passage in rng.choices(passages, k=count):
        words = passage.split()
        start = rng.randrange(max(1, len(words) - 10))
        asked = words[start : start + rng.randint(7, 14)]
        gap = rng.choice([i for i, word in enumerate(asked) if not word[0].islower()] or [0])
        asked = [word.strip(",.") for word in asked[:gap] + asked[gap + 2 :] if rng.random() < 0.85]
        text = rng.choice(passages) if rng.random() < unrelated else passage
        pairs.append(f"{rng.choice(OPENINGS)} {' '.join(asked)}?\t{' '.join(text.split())}")
    return pairs


def reranker(data, out, options):
    content = with_others(questions(data, 0), 3) + made_up(data, 10_000, unrelated=0.2)
    both = teacher_and_student(
        "cross-encoder/ms-marco-MiniLM-L6-v2", some(content, len(content)), out, options
    )
    pairs = with_others(questions(data, 1), 2)
    theirs, ours = (torch.tensor(list(map(float, predict(side, pairs, lambda _: None)))) for side in both)
    print(f"{len(pairs)} real pairs: relative error {(ours - theirs).norm() / theirs.norm():.4f}")
    print(f"Ranked alike: {100 * ranked_alike(ours, theirs):.2f}")


def word_f1(answer, truth):
    """SQuAD's: without case, punctuation and articles."""
    bare = (text.lower().translate(str.maketrans("", "", string.punctuation)) for text in (answer, truth))
    ours, theirs = (Counter(word for word in text.split() if word not in ("a", "an", "the")) for text in bare)
    return 2 * (ours & theirs).total() / ((ours + theirs).total() or 1)


def answers(data, out, options):
    content = with_others(questions(data, 0), 0) + made_up(data, 5000, unrelated=0)
    name = "distilbert/distilbert-base-cased-distilled-squad"
    both, asked = teacher_and_student(name, some(content, len(content)), out, options), questions(data, 1)
    found = [
        [line.split("\t")[0] for line in predict(side, with_others(asked, 0), lambda _: None)]
        for side in both
    ]
    theirs, ours = (100 * sum(map(word_f1, side, (row[3] for row in asked))) / len(asked) for side in found)
    print(f"XQuAD, {len(asked)} questions: F1 of the teacher {theirs:.2f}, of the student {ours:.2f}")
    print(f"The same answer: {100 * sum(map(str.__eq__, *found)) / len(asked):.2f}")
