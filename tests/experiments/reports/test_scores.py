import pytest
from support.made_up_runs import made_up_runs

from tidnorm.experiments.reports.scores import Metric, metric_for, verdict


@pytest.mark.parametrize(
    ("metric", "reference", "ours", "expected"),
    [
        ("F1", [70], [70.49], "tie"),
        ("F1", [70], [70.5], "win"),
        ("F1", [70], [69.5], "loss"),
        # Deviations of 1 and 7 pool to 5.
        ("F1", [69, 70, 71], [58.1, 65.1, 72.1], "tie"),
        ("F1", [69, 70, 71], [57.9, 64.9, 71.9], "loss"),
        ("F1", [70, 70], [90, None], "loss"),
        ("F1", [70, None], [90, None], "win"),
        ("F1", [None], [70], "uninformative"),
        ("F1", [11.5], [11.5], "uninformative"),
        ("F1", [10, 30], [20, 20], "uninformative"),
        ("perplexity", [5], [5.04], "tie"),
        ("perplexity", [5], [5.06], "loss"),
        ("perplexity", [5], [4.94], "win"),
        ("perplexity", [9.5], [9.5], "uninformative"),
        ("perplexity", [50], [50], "uninformative"),
    ],
)
def test_the_rule_against_a_baseline_of_ten(metric, reference, ours, expected):
    assert verdict(made_up_runs("bn", ours), made_up_runs("ln", reference), Metric(metric)) == expected


def test_low_bleu_gives_way_to_perplexity():
    assert metric_for(made_up_runs("ln", [5.0], metric="BLEU")) == Metric("BLEU")
    assert metric_for(made_up_runs("ln", [4.9], metric="BLEU")) == Metric("perplexity", "perplexity")
