import csv
import random

import pytest
from seqscore.encoding import get_encoding
from seqscore.model import Mention, Span
from support.datafiles import delimited, everything, save

from tidnorm._core.errors import InputError
from tidnorm.experiments.readers import read_dataset

TAGS = ["B-PER", "I-PER", "O", "O", "B-LOC", "B-LOC", "O"]
SENTENCES = [([f"Ann{n}", "Lee", '"', "#", "Rome", "Oslo", ","], TAGS) for n in range(10)]
ROWS = [row for words, tags in SENTENCES for row in [*zip(words, tags, strict=True), ()]]


def columns(sentences, line="{} {}"):
    return "\n".join(
        "".join(f"{line.format(*pair)}\n" for pair in zip(*one, strict=True)) for one in sentences
    )


CLEAN = columns(SENTENCES)
FORMS = {
    "windows.txt": "\ufeff" + CLEAN.replace("\n", " \r\n"),
    "tabs.tsv": columns(SENTENCES, "{}\t{}"),
    "aligned.txt": columns(SENTENCES, "{:10} {}"),
    "four.txt": "-DOCSTART- -X- O O\n\n" + columns(SENTENCES, "{} NN I-NP {}"),
    "tag-first.bio": columns(SENTENCES, "{1}\t{0}"),
    "numbered.conll": columns(SENTENCES, "1\t{}\t{}"),
    "comments.txt": CLEAN.replace("Ann", "# id = 4\nAnn"),
    "title.txt": "My corpus, second draft\n\nword tag\n" + CLEAN,
    "spellings.txt": CLEAN.replace("B-LOC", "b_loc", 1).replace(" O\n", " o\n", 1),
    "sheet.csv": delimited([("Token", "Label"), *(row or ("", "") for row in ROWS)], delimiter=";"),
    "quoted.tsv": delimited(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_saved_form_gives_the_clean_result(tmp_path, name):
    found = read_dataset(save(tmp_path / name, FORMS[name]))
    assert (found.task, found.spans, everything(found)) == ("tag", True, SENTENCES)


@pytest.mark.parametrize("scheme", ["IOB", "BIO", "BIOES", "BMES", "BILOU", "BMEOW"])
def test_every_scheme_gives_the_same_spans(tmp_path, scheme):
    rng, written, expected = random.Random(0), [], []
    for n in range(100):
        cuts = sorted(rng.sample(range(13), 6))
        spans = [Span(*cuts[index : index + 2]) for index in range(5) if rng.random() < 0.7]
        mentions = [Mention(span, rng.choice(["PER", "WORK-OF-ART"])) for span in spans]
        words = [f"w{n}-{index}" for index in range(12)]
        written.append((words, get_encoding(scheme).encode_mentions(mentions, 12)))
        expected.append((words, list(get_encoding("BIO").encode_mentions(mentions, 12))))
    assert everything(read_dataset(save(tmp_path / "a.txt", columns(written)))) == sorted(expected)


@pytest.mark.parametrize(
    ("tags", "spans", "expected"),
    [
        ("DET NOUN VERB NOUN", False, "DET NOUN VERB NOUN"),
        ("O PER PER O O", True, "O B-PER I-PER O O"),
        ("B M E S", True, "B-SPAN I-SPAN I-SPAN B-SPAN"),
    ],
)
def test_tags_without_a_prefix_or_a_type(tmp_path, tags, spans, expected):
    sentences = [([f"w{n}{index}" for index in range(len(tags.split()))], tags.split()) for n in range(10)]
    found = read_dataset(save(tmp_path / "a.txt", columns(sentences)))
    assert (found.task, found.spans, found.train[0].tags) == ("tag", spans, expected.split())


def test_a_token_may_be_or_hold_a_space(tmp_path):
    odd = (["New York", "\u3000", "is"], ["B-LOC", "O", "O"])
    assert odd in everything(read_dataset(save(tmp_path / "a.txt", columns([*SENTENCES, odd], "{}\t{}"))))


def test_conllu_gives_words_and_parts_of_speech(tmp_path):
    rest = "\t_" * 6
    sentence = f"# text = del N\n1-2\tdel\t_\t_{rest}\n1\tde\tde\tADP{rest}\n2\tN\tel\tDET{rest}\n\n"
    found = read_dataset(
        save(tmp_path / "a.conllu", "".join(sentence.replace("N", str(n)) for n in range(5)))
    )
    assert everything(found)[0] == (["de", "0"], ["ADP", "DET"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("Lee I-PER", "Lee", 1), "a.txt, line 2: found 'Lee' where other lines have 2"),
        (CLEAN.replace("Ann0 B-PER", "Ann0", 1), "line 1: found 'Ann0'"),
        (CLEAN.replace("Ann1 B-PER", "Ann1 PER"), "line 9: 'PER' is not a tag"),
        (CLEAN.replace("\n", "\n\n"), "blank lines between sentences only"),
        (CLEAN.replace("\n\n", "\n") * 200, "line 10001: a sentence may hold 10,000 tokens"),
    ],
    ids=["ragged", "ragged first", "bad tag", "double spaced", "no breaks"],
)
def test_bad_input_names_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_dataset(save(tmp_path / "a.txt", content))
