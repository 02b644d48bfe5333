"""A manifest's settings name the commits that Hub names stood for, and are valid settings again."""

import pytest

from training.results.comparison import differences, training_settings
from training.results.manifest import build_manifest
from training.settings.run import Settings
from training.store.run.inventory import Inventory

COMMIT = "a" * 40


def config_with_pins(lab, changes, pins):
    """As if the planner had fetched these from the Hub."""
    spec = lab.spec()
    settings = Settings.model_validate(spec.settings.as_written() | changes)
    provenance = spec.provenance | {"pins": dict.fromkeys(pins, COMMIT)}
    config = build_manifest(Inventory(spec.model_copy(update={"settings": settings, "provenance": provenance})))[
        "config"
    ]
    assert not list(differences(training_settings(config), training_settings(settings.as_written())))
    return config


def test_a_teacher_from_the_hub_gets_its_commit(new_lab):
    config = config_with_pins(
        new_lab(), {"objective": {"name": "distill", "teacher": "lab/large"}}, ["objective.teacher"]
    )
    assert config["objective"]["teacher_revision"] == COMMIT


@pytest.mark.parametrize(("tokenizer", "revision"), [(None, None), ({}, None), ({"pretrained": "lab/words"}, COMMIT)])
def test_a_tokenizer_gets_a_commit_only_if_it_is_named(new_lab, tokenizer, revision):
    changes = {"model": {"pretrained": "lab/small"}, "tokenizer": tokenizer}
    config = config_with_pins(new_lab(), changes, ["model", "tokenizer"])
    assert config["model"]["revision"] == COMMIT and (config["tokenizer"] or {}).get("revision") == revision
