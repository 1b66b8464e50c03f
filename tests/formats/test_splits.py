import subprocess
import sys
from collections import Counter

import pytest
from support.datafiles import delimited, everything, reviews, save

from tidnorm._core.errors import InputError
from tidnorm.experiments.readers import read_dataset
from tidnorm.formats import Labelled, split_examples


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        (["train.csv", "valid.csv", "test.csv"], (100, 20, 40)),
        (["My_Training.csv", "dev.csv.gz", "sst.TEST.csv"], (100, 20, 40)),
        (["train.csv", "test.csv"], (90, 10, 20)),
        (["train.csv", "val.csv"], (100, 20, 0)),
        (["valid.csv", "test.csv"], (90, 10, 20)),
        (["test.csv"], (80, 10, 10)),
        (["reviews.csv"], (80, 10, 10)),
    ],
)
def test_missing_splits_come_from_the_training_data(tmp_path, names, sizes):
    written = [reviews(count, seed) for seed, count in enumerate([100, 20, 40][: len(names)])]
    for name, rows in zip(names, written, strict=True):
        save(tmp_path / name, delimited(rows))
    save(tmp_path / "README.md", "About")
    save(tmp_path / ".DS_Store", b"\0")
    found = read_dataset(tmp_path)
    assert (len(found.train), len(found.valid), len(found.test)) == sizes
    assert everything(found) == sorted(row for rows in written for row in rows)
    assert set(found.train) <= set(written[0])


def test_held_out_parts_have_each_class_in_proportion_and_copies_stay_together():
    examples = [Labelled(f"text {n // 2}", "rare" if n < 100 else "common") for n in range(1000)]
    found = split_examples("toy", "classify", examples)
    assert Counter(label for _, label in found.test) == {"rare": 10, "common": 90}
    assert not set(found.train) & {*found.valid, *found.test}


def test_unusable_folders(tmp_path):
    with pytest.raises(InputError, match="nowhere does not exist"):
        read_dataset(tmp_path / "nowhere")
    with pytest.raises(InputError, match="holds no data"):
        read_dataset(tmp_path)
    with pytest.raises(InputError, match="--task is 'ner'"):
        read_dataset(tmp_path, "ner")
    save(tmp_path / "train.csv", delimited(reviews()))
    save(tmp_path / "test.csv", delimited([("a text", "0"), ("another", "1")]))
    with pytest.raises(InputError, match="test data has the labels '0', '1'"):
        read_dataset(tmp_path)
    packed = save(tmp_path / "train.csv.gz", delimited(reviews()))
    with pytest.raises(InputError, match=r"could be 'train\.csv', 'train\.csv\.gz'"):
        read_dataset(tmp_path)
    packed.write_bytes(packed.read_bytes()[:-20])
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_dataset(packed)


def test_reading_and_planning_do_not_import_torch():
    code = "import sys, tidnorm.experiments.study.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
