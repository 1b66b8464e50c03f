import io
import json

import pytest
from support.datafiles import delimited, everything, save

from tidnorm._core.errors import InputError
from tidnorm.experiments.readers import read_dataset
from tidnorm.formats import read_lines, text

PAIRS = [(f"satz {n} über\u2028alles", f"it &apos;s {n} &amp;lt;") for n in range(10)]
EXPECTED = [(f"satz {n} über alles", f"it 's {n} &lt;") for n in range(10)]
GERMAN, ENGLISH = ([pair[side] for pair in PAIRS] for side in (0, 1))


def save_sides(folder, german=GERMAN, english=ENGLISH):
    save(folder / "train.de.gz", "\ufeff" + "\r\n".join(german) + "\r\n\r\n")
    save(folder / "train.en", "\n".join(english))
    return folder


def test_parallel_files_translate_into_english_unless_told(tmp_path):
    found = read_dataset(save_sides(tmp_path))
    assert (found.task, found.languages, everything(found)) == ("translate", ("de", "en"), EXPECTED)
    assert everything(read_dataset(tmp_path, target="DE")) == [pair[::-1] for pair in EXPECTED]
    assert read_dataset(tmp_path / "train.en", "translate").languages == ("en", "de")
    assert read_dataset(tmp_path, "lm", source="de").train[0] == EXPECTED[0][0]


@pytest.mark.parametrize(
    "rows",
    [PAIRS, [("id", "EN", "de", ""), *((n, en, de, "") for n, (de, en) in enumerate(PAIRS))]],
    ids=["bare", "header"],
)
def test_pairs_in_a_table(tmp_path, rows):
    path = save(tmp_path / "pairs.tsv", delimited(rows, delimiter="\t"))
    assert everything(read_dataset(path, "translate")) == EXPECTED


def test_misaligned_files_are_refused_and_half_pairs_reported(tmp_path):
    with pytest.raises(InputError, match=r"train\.de\.gz has 10 lines but .*train\.en has 9"):
        read_dataset(save_sides(tmp_path, english=ENGLISH[1:]))
    with pytest.raises(InputError, match=r"at different places \(line 1, 6\)"):
        read_dataset(save_sides(tmp_path, ["", *GERMAN], [*ENGLISH[:5], "", *ENGLISH[5:]]))
    found = read_dataset(save_sides(tmp_path, ["", *GERMAN[1:]]))
    assert everything(found) == EXPECTED[1:]
    assert "one side empty, at line 1." in found.notes[0]
    save(tmp_path / "test.de", "satz")
    with pytest.raises(InputError, match="no test file for 'en'"):
        read_dataset(tmp_path)


def test_prose_keeps_its_order_and_holds_out_its_end(tmp_path):
    lines = [f"Line {n}, of {'many, ' * (n % 3)}words." for n in range(20)]
    objects = "\n".join(json.dumps({"text": line}) for line in lines)
    for path, task in (
        (save(tmp_path / "a.txt", " \n\n".join(lines)), None),
        (save(tmp_path / "a.jsonl", objects), "lm"),
    ):
        found = read_dataset(path, task)
        assert (found.task, found.train, found.valid, found.test) == (
            "lm",
            lines[:16],
            lines[16:18],
            lines[18:],
        )


def test_lines_keep_their_count(tmp_path, monkeypatch):
    content = "\ufeffone  two\r\n\r\ncafe\u0301"
    assert list(read_lines(save(tmp_path / "a.gz", content))) == ["one two", "", "café"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode()), "ascii"))
    assert list(read_lines(None)) == ["one two", "", "café"]
    with pytest.raises(InputError, match="line 2: this is not UTF-8"):
        list(read_lines(save(tmp_path / "b.txt", b"fine\ncaf\xe9")))


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_limits(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    path = save(tmp_path / name, "a" * 101)
    with pytest.raises(InputError, match="over 100 bytes"):
        read_dataset(path)
    with pytest.raises(InputError, match="line 1: a line may hold 100"):
        list(read_lines(path))
