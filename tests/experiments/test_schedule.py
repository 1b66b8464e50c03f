import numpy as np
import pytest

from tidnorm.experiments.examples import Examples
from tidnorm.experiments.presets import settings_for
from tidnorm.experiments.schedule import bucket, in_steps, learning_rates, one_pass


@pytest.mark.parametrize("seed", range(20))
def test_a_pass_covers_every_example_within_the_limits(seed):
    random = np.random.default_rng(seed)
    examples = Examples(random.integers(1, 100, size=(random.integers(1, 300), 2)))
    order, size = ["sorted", "shuffled"][seed % 2], int(random.integers(1, 40))
    settings = settings_for("translate", order=order, batch_size=size, batch_tokens=600)
    once, full = (one_pass(examples, settings, random, full=full) for full in (False, True))
    assert sorted(np.concatenate(once)) == list(range(len(examples)))
    assert set(np.concatenate(full)) == set(range(len(examples)))
    assert max(map(len, full)) <= size
    if order == "sorted":
        assert all(len(rows) * max(examples.longest(rows)) <= 600 for rows in once)
    else:
        assert len({len(rows) for rows in full}) == 1


def test_only_sorted_batches_hold_one_length_each():
    examples = Examples(np.repeat(np.arange(1, 11), 8)[:, None])
    for order, expected in (("sorted", True), ("shuffled", False)):
        batches = one_pass(examples, settings_for("tag", batch_size=8, order=order), np.random.default_rng(0))
        assert all(len(set(examples.lengths[rows, 0])) == 1 for rows in batches) == expected


def test_buckets_are_few_and_hold_their_lengths():
    assert sorted({bucket(length) for length in range(1, 257)}) == [8, 16, 24, 32, 48, 64, 96, 128, 192, 256]
    assert all(bucket(length) >= length for length in range(1, 257))


def test_epochs_become_steps():
    settings = settings_for("tag", epochs=2.5, batch_size=10)
    assert in_steps(settings, Examples(np.ones((100, 1), dtype=np.int64))).steps == 25


@pytest.mark.parametrize(("decay", "last"), [("linear", 1 / 76), ("inverse_sqrt", 0.5), ("constant", 1)])
def test_the_rate_warms_up_and_decays(decay, last):
    rates = learning_rates(settings_for("tag", learning_rate=1, warmup=0.25, decay=decay), 100)
    assert rates[[0, 24, 99]].tolist() == pytest.approx([1 / 25, 1, last])
