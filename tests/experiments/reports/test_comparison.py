import csv
import io
from html.parser import HTMLParser

import pytest
from support.made_up_runs import made_up_results, made_up_run, made_up_runs

from tidnorm.experiments.reports.comparison import print_results, write_report
from tidnorm.experiments.reports.conclusion import comparisons, conclude
from tidnorm.experiments.reports.curves import loss_plots
from tidnorm.report.table import Table, csv_text

MARKUP = "<script>[red]$x^$\x1b[2J体"


def conclusion(**scores):
    runs = [run for norm, values in scores.items() for run in made_up_runs(norm, values)]
    return conclude(*comparisons(made_up_results(runs)))


@pytest.mark.parametrize(
    ("scores", "headline"),
    [
        ({"ln": [70], "bn": [60], "balanced": [70]}, "Balanced BN matches LayerNorm; plain BN falls behind."),
        ({"ln": [70], "bn": [80], "balanced": [60]}, "Plain BN beats LayerNorm; balanced BN falls behind."),
        ({"ln": [70], "bn": [60], "rbn": [None]}, "Plain BN and RBN fall behind LayerNorm."),
        (
            {"ln": [10], "balanced": [10]},
            "LayerNorm does not clearly beat a trivial baseline here, so no norm is judged against it.",
        ),
        ({"ln": [None], "bn": [60]}, "LayerNorm diverged, so there is nothing to compare with."),
        ({"bn": [60], "rbn": [65]}, "RBN reaches 65.0 F1, the best of these norms."),
        ({"bn": [65], "rbn": [65]}, "Plain BN reaches 65.0 F1, level with the best of these norms."),
        ({"bn": [None]}, "Every run diverged."),
    ],
)
def test_the_headline_follows_the_scores(scores, headline):
    assert conclusion(**scores).headline == headline


@pytest.mark.parametrize(
    ("on_batches", "reading"),
    [
        (70, "explains its deficit"),
        (65, "explains part of"),
        (60, "does not explain"),
        (50, "does better on"),
    ],
)
def test_running_statistics_are_blamed_only_when_they_are_the_cause(on_batches, reading):
    runs = made_up_runs("ln", [70]) + made_up_runs("bn", [60], score_batch_stats=on_batches)
    assert reading in conclude(*comparisons(made_up_results(runs))).findings[1]


def test_placements_are_judged_apart(tmp_path):
    scores = {("ln", "post"): 70, ("bn", "post"): 60, ("ln", "pre"): 60, ("bn", "pre"): 70}
    runs = [made_up_run(norm, score, placement=placement) for (norm, placement), score in scores.items()]
    write_report(made_up_results(runs), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Post-Norm</em> Plain BN falls behind LayerNorm." in page
    assert "Pre-Norm</em> Plain BN beats LayerNorm." in page


def test_weak_evidence_is_called_weak():
    assert "one seed" in conclusion(ln=[70], bn=[60]).warnings[0]
    assert conclusion(ln=[70, 71], bn=[60, None]).warnings == ["Plain BN diverged in 1 of 2 runs."]
    assert conclusion(ln=[70, 71], bn=[60, 61]).warnings == []
    assert not any("seed" in warning for warning in conclusion(ln=[None], bn=[None]).warnings)
    few = made_up_results(made_up_runs("ln", [70]), sizes={"train": 16, "valid": 2, "test": 2})
    assert "only 2 examples" in conclude(*comparisons(few)).warnings[0]
    short = made_up_results(made_up_runs("ln", [40], steps=30) + made_up_runs("bn", [70], steps=30))
    assert "30 steps shows which norm starts fastest" in conclude(*comparisons(short)).warnings[0]


def test_curves_average_the_seeds_that_measured_each_step():
    runs = made_up_runs("bn", [1, 2])
    runs[1]["curves"] = {"step": [5], "train_loss": [4.0], "valid_loss": [None]}
    training, validation = (plot.series[0] for plot in loss_plots({"bn": runs}))
    assert (training.x, training.y, validation.x) == ([5, 10], [3.0, 1.0], [10])


def test_markup_stays_text_in_the_page_and_the_terminal(tmp_path, capsys):
    samples = [dict.fromkeys(("input", "reference", "output"), MARKUP)]
    runs = made_up_runs("ln", [70, 72], samples=samples) + made_up_runs("bn", [60, None])
    results = made_up_results(runs, name=MARKUP, notes=[MARKUP])
    write_report(results, tmp_path / "report.html")
    print_results(results)

    tags, texts, links, parser = [], [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: (
        tags.append(tag),
        links.extend(value for name, value in attributes if name.endswith(("href", "src"))),
    )
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert "script" not in tags
    assert all(link.startswith("#") for link in links)
    assert tags.count("svg") == 5
    assert "".join(texts).count(shown) == 6
    printed = capsys.readouterr().out
    assert shown in printed
    assert "71.0 ± 1.4" in printed


def test_markup_stays_text_in_csv_and_markdown():
    assert list(csv.reader(io.StringIO(csv_text([["=1+1", " @a", -1.5, None]])))) == [
        ["'=1+1", "' @a", "-1.5", ""]
    ]
    assert Table(["a_b"], [["x|<i>\n*y*"]]).markdown() == "| a_b |\n| --- |\n| x\\|\\<i\\> \\*y\\* |\n"
