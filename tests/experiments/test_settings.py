import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import get_args

import pytest
from support.toy_tasks import TASKS

from tidnorm import InputError
from tidnorm.experiments.presets import PRESETS, read_overrides, settings_for
from tidnorm.experiments.settings import NormName, Settings
from tidnorm.layers import NORM_NAMES


def test_every_preset_serves_every_task_and_survives_its_dump():
    for preset in PRESETS:
        for task in TASKS:
            settings = settings_for(task, preset)
            assert Settings(**asdict(settings)) == settings


def test_the_norms_on_offer_are_those_that_exist():
    assert set(get_args(NormName)) == set(NORM_NAMES)


def test_the_manual_explains_every_setting():
    manual = (Path(__file__).parents[2] / "docs/compare.md").read_text(encoding="utf-8")
    assert {field.name for field in fields(Settings)} <= set(re.findall(r"`(\w+)`", manual))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"norm": "group"}, "Unknown norm 'group'. Choose from ln"),
        ({"widht": 8}, "Did you mean width"),
        ({"width": "64"}, "width must be a whole number"),
        ({"layers": True}, "layers must be a whole number"),
        ({"dropout": 1}, "dropout must be at least 0 and under 1"),
        ({"learning_rate": float("inf")}, "learning_rate must be above 0"),
        ({"width": 30, "heads": 4}, "multiple of heads"),
        ({"norm_layers": 9}, "cannot exceed layers"),
        ({"steps": 5, "epochs": 5}, "either steps or epochs"),
        ({"convolution": True}, "reads the next token"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        settings_for("lm", **overrides)


def test_settings_that_a_norm_ignores_do_not_make_another_run():
    assert settings_for("tag", norm="ln", penalty_weight=1, strength=0) == settings_for("tag", norm="ln")
    assert settings_for("tag", norm="rbn", penalty_weight=1) != settings_for("tag", norm="rbn")


def test_an_override_displaces_what_would_overrule_it():
    assert settings_for("translate", "paper", steps=3).epochs is None
    assert settings_for("tag", epochs=2).steps is None
    assert settings_for("translate", "paper", norm="rbn").mean_weight == 0.0167
    assert settings_for("translate", "paper", norm="rbn", penalty_weight=0.1).mean_weight is None


def test_a_settings_file_is_read_or_named_with_its_line(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b"\xef\xbb\xbfwidth = 128\r\norder = 'shuffled'\r\n")
    assert read_overrides(path) == {"width": 128, "order": "shuffled"}
    path.write_text("width = 128\norder = shuffled\n")
    with pytest.raises(InputError, match=r"mine\.toml.*line 2"):
        read_overrides(path)
