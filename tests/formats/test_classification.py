import csv
import json
import random
import unicodedata

import pytest
from support.datafiles import delimited, everything, reviews, save

from tidnorm._core.errors import InputError
from tidnorm.experiments.readers import read_dataset

ROWS = reviews()
TABLE = [("text", "label"), *ROWS]
CLEAN = delimited(TABLE)
OBJECTS = [{"Label": label, "id": n, "text": text, "meta": {"a": []}} for n, (text, label) in enumerate(ROWS)]
FORMS = {
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "packed.csv.gz": CLEAN,
    "CAPITALS.CSV": CLEAN,
    "table.txt": CLEAN,
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "semicolons.csv": delimited(TABLE, delimiter=";"),
    "hint.csv": "sep=;\n" + delimited(TABLE, delimiter=";"),
    "quoted.tsv": delimited(TABLE, delimiter="\t"),
    "unquoted.tsv": "".join(f"{text}\t{label}\n" for text, label in TABLE),
    "breaks.csv": delimited([(text.replace(" ", "\n", 1), label) for text, label in TABLE]),
    "breaks.tsv": delimited([(text.replace(" ", "\n", 1), label) for text, label in TABLE], delimiter="\t"),
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,\n  \n"),
    "title.csv": "Sentiment, March\n\n# exported today\n" + CLEAN,
    "title-only.csv": "Reviews\n" + delimited(ROWS),
    "joined.csv": delimited([*TABLE[:20], TABLE[0], *TABLE[20:]]),
    "no-header.csv": delimited(ROWS),
    "label-first.csv": delimited([row[::-1] for row in ROWS], quoting=csv.QUOTE_ALL),
    "foreign.csv": delimited([("Export", "März"), ("Klasse", "Bewertung"), *(row[::-1] for row in ROWS)]),
    "renamed.csv": delimited(
        [("", " Sentiment", "Review Text"), *((n, *r[::-1]) for n, r in enumerate(ROWS))]
    ),
    "identifiers.csv": delimited([(f"{n:064x}", *row, "checked") for n, row in enumerate(ROWS)]),
    "trailing.csv": CLEAN.replace("\n", ",\n"),
    "by-class.csv": delimited([TABLE[0], *sorted(ROWS, key=lambda row: row[1])]),
    "spellings.csv": CLEAN.replace(",pos", ", POS ", 2).replace(",neg", ",Neg.", 1),
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_saved_form_gives_the_clean_result(tmp_path, name):
    clean, found = (
        read_dataset(save(tmp_path / "a.csv", CLEAN)),
        read_dataset(save(tmp_path / name, FORMS[name])),
    )
    assert everything(found) == sorted(ROWS)
    assert (found.task, found.train, found.valid, found.test) == (
        "classify",
        clean.train,
        clean.valid,
        clean.test,
    )


@pytest.mark.parametrize("seed", range(40))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path, seed):
    rng = random.Random(seed)
    pieces = ["word", "类别", "ж", ",", ";", '"', "|", "\t", "\n", "'", "label", "NA", "7", " ", " "]
    labels = rng.choice(
        [["NA", "null"], ["007", "7", "1e3"], ["text", "class"], ["体育", "健康"], ["=1", "<b>"]]
    )
    rows = [(f"t {n} " + "".join(rng.choices(pieces, k=8)), labels[n % len(labels)]) for n in range(30)]
    step, header = rng.choice([1, -1]), rng.choice([[], [("sentence", "category")], [("Satz", "Art")]])
    text = delimited([row[::step] for row in header + rows], delimiter=rng.choice(",;\t"))
    found = read_dataset(save(tmp_path / "data.csv", text))
    assert everything(found) == sorted((" ".join(text.split()), label) for text, label in rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv is empty"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.csv", CLEAN + "one, two,pos\n", "a.csv, line 42: 3 fields where the header has 2"),
        ("a.csv", 'text,label\n"a\nb",pos\nshort\n', "line 4: 1 field"),
        ("a.csv", CLEAN + "unlabelled,\n", "line 42: no label"),
        ("a.csv", CLEAN + '"open,pos\nmore,neg\n', "line 42: a quote is not closed"),
        ("a.csv", CLEAN.replace(",neg", ",pos"), "only one class, 'pos'"),
        ("a.csv", CLEAN.encode("cp1252"), r"line \d+: this is not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        (
            "a.csv",
            delimited([(t, label, n % 3) for n, (t, label) in enumerate(ROWS)]),
            "columns 2, 3. Choose",
        ),
        ("a.csv", delimited([(text, n) for n, (text, _) in enumerate(ROWS)]), "40 different labels"),
        ("a.csv", delimited([("id", "label"), *enumerate("ab" * 9)]), "no text, only numbers"),
        ("a.csv", "text,label\ngood,pos\nbad,neg\n", "too few examples"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b", "label": [1]}', "line 3: no label"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: .* half of a character"),
        ("a.jsonl", '{"text": "a", "labels": [1], "site": "x"}', "'labels' is a list"),
        ("a.jsonl", '{"id": "0", "tokens": ["a"], "ner_tags": [0]}', "'ner_tags' is a list"),
        ("a.txt", "__label__pos good film\n__label__neg bad film\n" * 9, "fastText"),
        ("a.tsv", "".join(f"ein hund {n}\ta dog {n}\n" for n in range(9)), "--task translate"),
        ("a.tsv", "".join(f"ein hund {n}\ta dog {n}\n" for n in range(30)), "--task translate"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_input_names_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_dataset(save(tmp_path / name, content))


def test_quotes_in_an_unquoted_tsv_do_not_join_rows(tmp_path):
    rows = [
        ('"opens', "pos"),
        ("between", "neg"),
        ('closes"', "pos"),
        *[(f"more {n}", "neg") for n in range(5)],
    ]
    path = save(tmp_path / "a.tsv", "".join(f"{text}\t{label}\n" for text, label in rows))
    assert everything(read_dataset(path)) == sorted(rows)


def test_options_choose_columns(tmp_path):
    rows = [("a", "b", "c", "d"), *((text, f"x{n}", label, n % 3) for n, (text, label) in enumerate(ROWS))]
    path = save(tmp_path / "a.csv", delimited(rows))
    found = read_dataset(path, text_column="B,a", label_column="4")
    assert (f"x4 {ROWS[4][0]}", "1") in everything(found)
    with pytest.raises(InputError, match="--label-column is 'e'"):
        read_dataset(path, label_column="e")


@pytest.mark.parametrize("first", [0, 1])
def test_class_csv_takes_names_and_joins_title_and_text(tmp_path, first):
    rows = [(first + n % 2, f"Title {n}", f"One\\ntwo {n}") for n in range(20)]
    save(tmp_path / "train.csv.gz", delimited(rows, quoting=csv.QUOTE_ALL))
    save(tmp_path / "classes.txt", "World\r\nSports\r\n\r\n")
    assert ("Title 3 One two 3", "Sports") in everything(read_dataset(tmp_path))
    save(tmp_path / "classes.txt", "World\n")
    with pytest.raises(InputError, match=r"classes\.txt names 1 "):
        read_dataset(tmp_path)


def test_other_files_follow_the_training_header_and_oddities_are_reported(tmp_path):
    save(tmp_path / "train.csv", delimited([("Satz", "Art"), *ROWS, ("", "pos")]))
    save(tmp_path / "test.csv", delimited([("Art", "Satz"), ("POS", "one"), ("meh", "two")]))
    found = read_dataset(tmp_path)
    assert sorted(found.test) == [("one", "pos"), ("two", "meh")]
    assert found.labels == ["meh", "neg", "pos"]
    notes = " ".join(found.notes)
    assert "unseen in training: 'meh'" in notes
    assert "without text, at line 42" in notes
    assert "Read 'POS' as 'pos'" in notes
