"""`predict` on each kind of head, against the model called on one line at a time."""

import pytest
import torch
from support.families import CLASSIFIER, ENCODER, FAMILIES, hugging_face
from support.pretrained import write_model
from torch.nn import functional as F

from tidnorm import InputError
from tidnorm.integrations.transformers.loading import load_pretrained
from tidnorm.integrations.transformers.predict import predict

LINES = ["w5 w6 [MASK] w8 w9 w10", "w11", "w12 w13 w14"]


def label(model, tokenizer, ids):
    chances = model(ids).logits[0].softmax(-1)
    return f"LABEL_{chances.argmax()}\t{chances.max():.4f}"


def tags(model, tokenizer, ids):
    pairs = zip(tokenizer.convert_ids_to_tokens(ids[0]), model(ids).logits[0].argmax(-1), strict=True)
    return " ".join(f"{word}/LABEL_{tag}" for word, tag in pairs if word.startswith("w"))


def filled(model, tokenizer, ids):
    return tokenizer.decode(
        torch.where(ids == 4, model(ids).logits.argmax(-1), ids)[0], skip_special_tokens=True
    )


def continuation(model, tokenizer, ids):
    return tokenizer.decode(
        model.generate(ids, max_length=46)[0, ids.shape[1] :][:40], skip_special_tokens=True
    )


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (FAMILIES["bert"].make, label),
        (hugging_face("bert", "AutoModelForTokenClassification", **ENCODER), tags),
        (FAMILIES["roberta"].make, filled),
        (FAMILIES["gpt2"].make, continuation),
    ],
)
def test_batched_lines_match_single_ones(tmp_path, make, expected):
    pretrained = load_pretrained(write_model(tmp_path, make, framed=expected is not continuation))
    model, tokenizer = pretrained.model, pretrained.processor
    with torch.no_grad():
        alone = [expected(model, tokenizer, tokenizer(line, return_tensors="pt").input_ids) for line in LINES]
    assert list(predict(load_pretrained(tmp_path), ["", *LINES], print)) == ["", *alone]


def test_embeddings_are_unit_means_over_real_tokens(tmp_path, capsys):
    pretrained = load_pretrained(write_model(tmp_path, hugging_face("bert", **ENCODER)))
    lines = [*LINES, "w5 " * 100]
    for line, printed in zip(lines, predict(load_pretrained(tmp_path), lines, print), strict=True):
        states = pretrained.model(**pretrained.processor(line, truncation=True, return_tensors="pt"))[0][0]
        torch.testing.assert_close(
            torch.tensor([float(x) for x in printed.split()]), F.normalize(states.mean(0), dim=0)
        )
    assert "line 4 has 102 tokens, and was cut to 64" in capsys.readouterr().out


def test_a_head_without_a_format_is_refused(tmp_path):
    write_model(tmp_path, hugging_face("bert", "AutoModelForMultipleChoice", **ENCODER))
    with pytest.raises(InputError, match="no output format for a BertForMultipleChoice"):
        list(predict(load_pretrained(tmp_path), LINES, print))


def test_a_pair_gets_the_score_of_both_its_texts(tmp_path):
    pretrained = load_pretrained(
        write_model(tmp_path, hugging_face("bert", CLASSIFIER, **ENCODER, num_labels=1))
    )
    score = pretrained.model(
        **pretrained.processor("w5 w6", "w7", return_token_type_ids=True, return_tensors="pt")
    )
    (line,) = predict(pretrained, ["w5 w6\tw7"], print)
    assert float(line) == pytest.approx(score.logits.item(), rel=1e-4)


def test_an_answer_is_the_best_span_of_the_passage(tmp_path):
    make = hugging_face("bert", "AutoModelForQuestionAnswering", **ENCODER)
    pretrained, words = load_pretrained(write_model(tmp_path, make)), ["w7", "w8", "w9", "w10", "w11"]
    output = pretrained.model(**pretrained.processor("w5 w6", " ".join(words), return_tensors="pt"))
    logits = {
        (i, j): output.start_logits[0, 4 + i] + output.end_logits[0, 4 + j]
        for j in range(5)
        for i in range(j + 1)
    }
    first, last = max(logits, key=logits.get)
    (line,) = predict(pretrained, ["w5 w6\t" + " ".join(words)], print)
    assert line.split("\t")[0].split() == words[first : last + 1]
    with pytest.raises(InputError, match="Line 1 is no pair"):
        list(predict(pretrained, ["w5 w6"], print))
    with pytest.raises(InputError, match="Line 2 has 3 columns"):
        list(predict(pretrained, ["w5\tw6", "w5\tw6\tw7"], print))
