"""A text file as batches."""

import gzip

import pytest
from support.families import FAMILIES
from support.pretrained import sentences, write_model, write_sentences

from tidnorm import InputError
from tidnorm._core.batches import Reservoir
from tidnorm._core.huggingface.tokens import unpack
from tidnorm.integrations.transformers.loading import load_pretrained
from tidnorm.integrations.transformers.text import text_batches


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return load_pretrained(write_model(tmp_path_factory.mktemp("bert"), FAMILIES["bert"].make))


def rows_of(pretrained, path):
    return [row["input_ids"].tolist() for batch in text_batches(pretrained, path) for row in unpack(batch)]


def test_saved_forms_give_the_clean_files_batches(bert, tmp_path):
    clean = rows_of(bert, write_sentences(tmp_path / "clean.txt", 50))
    assert sorted(clean) == sorted(bert.processor(sentences(50))["input_ids"])
    untidy = "\ufeff" + "\r\n\r\n".join(f"  {line}\t" for line in sentences(50))
    (tmp_path / "untidy.txt.gz").write_bytes(gzip.compress(untidy.encode()))
    assert rows_of(bert, tmp_path / "untidy.txt.gz") == clean


def test_a_long_line_is_cut_into_framed_pieces_and_loses_nothing(bert, tmp_path):
    (tmp_path / "long.txt").write_text("w7 " * 1000)
    rows = rows_of(bert, tmp_path / "long.txt")
    assert max(map(len, rows)) == 64 and all(row[0] == 1 and row[-1] == 2 for row in rows)
    assert sum(row.count(7) for row in rows) == 1000


def test_the_sample_is_spread_over_the_whole_file():
    kept = [number for (number,) in Reservoir(400, ([n] for n in range(10_000))).items]
    assert len(set(kept)) == 400
    assert all(70 < sum(n // 2500 == quarter for n in kept) < 130 for quarter in range(4))


def test_a_decoder_reads_the_models_own_answers(tmp_path):
    t5 = load_pretrained(write_model(tmp_path / "t5", FAMILIES["t5"].make))
    (batch,) = text_batches(t5, write_sentences(tmp_path / "text.txt", 20), limit=1)
    predicted = t5.model(**batch).logits.argmax(-1)[:, :-1]
    assert (predicted == batch["decoder_input_ids"][:, 1:])[batch["decoder_attention_mask"][:, 1:] == 1].all()


@pytest.mark.parametrize(
    ("content", "message"), [(b"\n \n", "holds no text"), (b"w5\ncaf\xe9", "line 2.*UTF-8")]
)
def test_unusable_text(bert, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        text_batches(bert, tmp_path / "text.txt")


def test_a_tab_separates_the_texts_of_a_pair(bert, tmp_path):
    (tmp_path / "pairs.txt").write_text("w5 w6 \t\t w7 w8\t\r\nw5\tw6\tw7\nw9\t" + "w10 " * 100)
    rows = sorted(rows_of(bert, tmp_path / "pairs.txt"))
    assert rows == [[1, 5, 6, 2, 7, 8, 2], [1, 5, 6, 7, 2], [1, 9, 2, *[10] * 60, 2]]
