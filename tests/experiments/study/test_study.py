"""Planning, choosing and reporting, with made-up scores in place of training."""

import csv
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.datafiles import delimited, reviews, save
from support.made_up_runs import made_up_run

from tidnorm._core.errors import InputError
from tidnorm.experiments.study import command, plan
from tidnorm.experiments.study.command import rebuild_reports, run_studies
from tidnorm.experiments.study.execute import Ended
from tidnorm.experiments.study.spec import read_spec

STUDY = """
data = ["=a<b>"]
placement = ["post", "pre"]
norm = ["ln", "bn", "rbn"]
seeds = 2
[choose]
penalty_weight = [0.001, 0.01, 0.1]
"""
# RBN's test and validation score at each weight. The best on test is not the best on validation.
RBN = {0.001: (90, 60), 0.01: (70.2, 80), 0.1: (None, None)}


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """The jobs that were handed out."""
    handed = []

    def execute(jobs, store, workers, minutes):
        for job in jobs:
            settings = job.settings
            score, valid = {"ln": (70, 70), "rbn": RBN[settings.penalty_weight]}.get(settings.norm, (60, 60))
            run = made_up_run(settings.norm, score, settings.seed, valid_score=valid, score_recalibrated=75)
            store.write_run(job.key, job.data, run)
            handed.append(job)
            yield Ended(job, run, None)

    monkeypatch.setattr(command, "execute", execute)
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "data/=a<b>/train.csv", delimited(reviews()))
    return handed


def study(text=STUDY, name="grid", **options):
    run_studies([save(Path(f"{name}.toml"), text)], Path("out"), **options)
    with Path("out", name, "table.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_weights_are_chosen_on_validation_and_only_for_the_norm_that_has_them(trained):
    rows = study()
    assert len(trained) == 2 * 2 * (1 + 1 + 3)
    assert [(row["norm"], row["chosen"], row["mean"], row["against_ln"]) for row in rows[:3]] == [
        ("ln", "", "70.0", ""),
        ("bn", "", "60.0", "loss"),
        ("rbn", "penalty_weight 0.01", "70.2", "tie"),
    ]
    assert rows[0]["data"] == "'=a<b>"
    markdown = Path("out/grid/table.md").read_text(encoding="utf-8")
    assert "RBN beats or matches LayerNorm in 2 of 2 settings: 0 wins, 2 ties and 0 losses." in markdown
    assert "4 runs diverged" in markdown
    assert "=a<b>" not in Path("out/grid/report.html").read_text(encoding="utf-8")
    assert "=a<b>, Pre-Norm" in ElementTree.parse("out/grid/plots.svg").getroot().itertext()


def test_runs_are_shared_between_studies_but_not_between_versions_of_the_data(trained):
    other = 'data = "=a<b>"\nnorms = "bn"\nbatch_size = [2, 64]\nseeds = 1'
    study(STUDY.replace("seeds", "batch_size = 64\nseeds"))
    trained.clear()
    assert [row["batch_size"] for row in study(other, "other")] == ["2", "64"]
    assert [job.settings.batch_size for job in trained] == [2]
    save(Path("data/=a<b>/train.csv"), delimited(reviews(seed=1)))
    study(other, "other")
    assert len(trained) == 3


def test_shards_cover_every_run_once_and_unfinished_cells_stay_empty(trained):
    assert len(study(shard="2/3")) < 6
    assert "Not finished: 13 of 20 runs" in Path("out/grid/table.md").read_text(encoding="utf-8")
    study(shard="3/3")
    assert len(study(shard="1/3")) == 6
    assert len(trained) == len({job.key for job in trained}) == 20


def test_reports_are_rebuilt_without_the_data(trained):
    variant = '[variants.again]\nnorm = "bn"\nscored_with = "recalibrated"'
    rows = study(f'data = "=a<b>"\nplots = ["scores", "deficit"]\n{variant}', assignments=["seeds=1"])
    assert [(row["norm"], row["mean"], row["seeds"]) for row in rows] == [
        ("ln", "70.0", "1"),
        ("again", "75.0", "1"),
    ]
    before = {path: path.read_bytes() for path in Path("out/grid").iterdir()}
    shutil.rmtree("data")
    for path in before.keys() - {Path("out/grid/plan.json")}:
        path.unlink()
    rebuild_reports([Path("grid.toml")], Path("out"))
    assert {path: path.read_bytes() for path in Path("out/grid").iterdir()} == before

    row = next(Path("out/runs").iterdir())
    for content, message in ((b'{"version": 1, "sta', "is cut short"), (b'{"version": 2}', "newer tidnorm")):
        row.write_bytes(content)
        with pytest.raises(InputError, match=message):
            rebuild_reports([Path("grid.toml")], Path("out"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bn"', '"batch"', "grid.toml: Unknown norm 'batch'"),
        ("seeds = 2", "stepz = 2", "Did you mean steps"),
        ("seeds = 2", "seeds = ", "line 5"),
        ("seeds = 2", "seeds = 0", "seeds must be from 1"),
        ("seeds = 2", "steps = []", "steps must be a value or a list"),
        ("seeds = 2", 'plots = "pie"', "Unknown plot 'pie'"),
        ("seeds = 2", f"steps = {list(range(1, 5000))}", "the limit is 100,000"),
        ("seeds = 2", "penalty_weight = 1", r"cannot be in \[choose\]"),
        ("seeds = 2", "[variants.x]\nstrength = 0", "needs a norm"),
        ("seeds = 2", "[per_data.x]\nsteps = 1", "does not list"),
        ("=a<b>", "absent", "absent does not exist"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_study_stops_before_any_run(trained, old, new, message):
    with pytest.raises(InputError, match=message):
        study(STUDY.replace(old, new))
    assert not Path("out").exists()


def test_other_files_are_not_overwritten(trained):
    mine = save(Path("out/grid/table.csv"), "mine")
    with pytest.raises(InputError, match="not a study"):
        study()
    assert mine.read_text() == "mine"


def test_the_committed_studies_are_valid(tmp_path, monkeypatch):
    tasks = {
        "multi30k": "translate",
        "iwslt14": "translate",
        "ptb": "lm",
        "wikitext2": "lm",
        "cifar10": "image",
    }
    monkeypatch.setattr(plan, "find_source", lambda name, options, root: name)
    monkeypatch.setattr(plan, "summarise", lambda name: {"task": tasks.get(name, "tag"), "digest": name})
    planner = plan.Planner(tmp_path)
    plans = {
        path.stem: planner.add(read_spec(path)) for path in Path(__file__).parents[3].glob("studies/*.toml")
    }
    assert len(plans["main"]["rows"]) == 20
