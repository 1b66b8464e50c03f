import pickle

import pytest
import torch
from support.toy_tasks import TASKS, WORDS, toy_batch, toy_data, toy_examples, toy_settings

from tidnorm.experiments.tasks import prepare
from tidnorm.experiments.vocabulary import END, UNKNOWN
from tidnorm.formats import Dataset, Labelled, Pair, Tagged, docstrings, split_examples


def prepared(task, train, test, **described):
    return prepare(Dataset("toy", task, train, train, test, **described), toy_settings(task))


@pytest.mark.parametrize("task", TASKS)
def test_preparing_is_repeatable_and_picklable(task):
    again = prepare(split_examples("toy", task, toy_examples(task)), toy_settings(task))
    assert pickle.loads(pickle.dumps(again)).digest == toy_data(task).digest


def test_a_long_sentence_is_tagged_whole_and_reported():
    long = Tagged(["red", "blue"] * 30, ["B-X", "O"] * 30)
    data = prepared("tag", [long], [long], labels=["B-X", "O"], spans=True)
    assert data.test.examples.lengths[:, 0].tolist() == [24, 24, 12]
    assert "In test, 1 of 1 sentences pass max_length (24) and are tagged in pieces." in data.notes
    assert len(data.task.choose(data.task.build_model().eval(), data.test.examples)) == 60


def test_f1_counts_whole_spans():
    answers = [["B-PER", "I-PER", "O"], ["B-LOC"]]
    assert toy_data("tag").task.score(["B-PER", "O", "O", "B-LOC"], answers) == 50


def test_long_texts_are_cut_and_counted_however_long_their_words():
    texts = ["red " * 23, "red " * 24, "extraordinarily " * 23, "extraordinarily " * 500, "\u200b"]
    items = [Labelled(text, "a") for text in texts]
    data = prepared("classify", items, items, labels=["a"])
    assert data.train.lengths[:, 0].tolist() == [24, 24, 24, 24, 1]
    assert "In train, 2 of 5 texts are cut to max_length (24 tokens)." in data.notes


def test_text_without_spaces_is_cut_into_characters():
    data = prepared("lm", ["今天天气好", "今天好"], ["今天下雨"])
    labels = data.test.examples.sequences[0].columns["labels"][1:].tolist()
    assert labels == [*map(data.task.tokens.token_to_id, "今天"), UNKNOWN, UNKNOWN, END]
    assert "In test, 40.0% of the tokens count as <unk>." in data.notes


def test_the_decoder_reads_the_labels_one_step_late():
    batch = toy_batch("translate")
    real = batch["target_mask"][:, 1:]
    assert (batch["target"][:, 0] == END).all()
    assert torch.equal(batch["target"][:, 1:][real], batch["labels"][:, :-1][real])


def test_the_baselines_are_the_trivial_scores():
    pair = Pair(" ".join(WORDS), " ".join(WORDS))
    assert prepared("translate", [pair], [pair]).baseline["baseline"] == pytest.approx(100)
    # Counts with one added: <pad> 1, <unk> 1, </s> 2, a 4. The test line is "a </s>".
    assert prepared("lm", ["a a a"], ["a"]).baseline["baseline"] == pytest.approx(8**0.5)
    a, b = Labelled("x", "a"), Labelled("x", "b")
    assert prepared("classify", [a, b, b], [a, a, a, b], labels=["a", "b"]).baseline == {"baseline": 25}


def test_docstring_tags_restore_their_sentence():
    sentence = "If the URL isn't set, use os.path: Python knows."
    words, tags = docstrings.tagged(sentence)
    assert " ".join(words) == "if the url isn't set use os.path python knows"
    assert " ".join(map(docstrings.restored, words, tags)) == sentence
