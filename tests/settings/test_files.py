"""Settings files as people write and save them."""

from pathlib import Path

import pytest

from training.errors import UserError
from training.settings.experiment import load_experiment
from training.settings.resources import Resources
from training.settings.run import SettingsFile
from training.settings.validation import settings_tree

BASE = """\
name: x
tokenizer: {train: {vocab_size: 300}}
data:
  sources: {a: {path: a.txt}, b: {path: b.txt}}
  mixture: {a: 1, b: 1}
model: {architecture: llama, settings: {hidden_size: 8, rms_norm_eps: 1e-5}}
train:
  steps: 10
optimizer: {lr: 2e-5}
resources: {time: 4:00:00}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, overrides=None, encoding="utf-8"):
        Path("config.yaml").write_bytes(text.encode(encoding))
        return load_experiment(overrides=overrides).runs

    return load


def test_numbers_and_times_mean_what_they_look_like(load):
    run = load(BASE)["main"]
    assert (run.optimizer.lr, run.model.settings["rms_norm_eps"], run.resources.minutes) == (2e-5, 1e-5, 240)


@pytest.mark.parametrize("text", ["\ufeff" + BASE, BASE.replace("\n", "\r\n\r\n"), "---\n" + BASE.strip() + "  "])
def test_ways_of_saving(load, text):
    assert load(text) == load(BASE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE.replace("steps", "Steps"), "config.yaml:8: train.Steps: unknown key; did you mean steps?"),
        (BASE + "lr: 1\n", "config.yaml:11: lr: unknown key; did you mean optimizer.lr?"),
        (BASE.replace("steps: 10", "steps: ten"), "config.yaml:8: train.steps: should be a valid integer"),
        (BASE.replace("steps: 10", "steps: true"), "train.steps: must be a number"),
        (BASE.replace("  steps", "\tsteps"), "config.yaml:8: not valid YAML"),
        (BASE.replace("b: {", "a: {"), "config.yaml:4: data.sources.a: duplicate key"),
        (BASE.replace("name: x", "name: ../x"), "config.yaml:1: name: a name takes letters"),
        (BASE.replace("time: 4:00:00", 'partition: "a\\nrm x"'), "resources.partition"),
        (BASE + "schedule: {gamma: 0.5}", "config.yaml:11: schedule: gamma has no effect on the cosine schedule"),
        (BASE + "schedule:\n  min_lr: 1", "config.yaml:12: schedule.min_lr: 1.0 is above optimizer.lr"),
        (BASE + "monitor: {profiler: true, flop_counter: true}", "one at a time"),
        (BASE + "runs:\n  a: {}\n  b: {optimizer.lrr: 1}", "config.yaml:13: optimizer.lrr: unknown key"),
        (BASE + "runs: {a: {from: {run: b}}, b: {from: {run: a}}}", "a circle"),
        (BASE + "runs: {a: {from: {run: c}}}", "there is no run c"),
        (BASE + "runs: {a: {store: elsewhere}}", "store: is shared by all runs"),
        (BASE + "sweep: {seed: 3}", "config.yaml:11: sweep.seed: should be a list"),
        (BASE + "sweep: {seed: [1, 1]}", "both be called seed=1"),
        (BASE + "extends: config.yaml", "extends itself"),
        (BASE + "x: &x [*x]", "alias"),
        ("", "expected settings"),
        ("#" * 2**21, "larger than 1 MB"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UserError) as error:
        load(text)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_another_encoding_is_named(load):
    with pytest.raises(UserError, match="save it as UTF-8"):
        load(BASE, encoding="utf-16")


def test_extends_merges_and_overrides_win(load):
    Path("base.yaml").write_text(BASE)
    text = "extends: base.yaml\ndata: {mixture: {b: 1}}\ntokenizer: {pretrained: gpt2}\ntrain: {clip_norm: 2}"
    run = load(text, {"train": {"steps": "5", "clip_norm": "null"}, "model.settings.hidden_size": "16"})["main"]
    assert (run.train.steps, run.train.clip_norm, run.optimizer.lr) == (5, None, 2e-5)
    assert (run.data.mixture, run.tokenizer.train, run.model.settings["hidden_size"]) == ({"b": 1}, None, 16)


def test_an_override_may_choose_another_schedule_or_form(load):
    text = BASE + "schedule: {warmup_ratio: 0.1, min_lr_ratio: 0.1}"
    schedule = load(text, {"schedule": {"name": "constant", "warmup_steps": 3}})["main"].schedule
    assert (schedule.name, schedule.warmup_steps, schedule.warmup_ratio) == ("constant", 3, None)


def test_a_configfile_replaces_the_default(load):
    load(BASE + "seed: 5")
    Path("other.yaml").write_text(BASE)
    assert load_experiment([Path("other.yaml")]).runs["main"].seed == 0


def test_a_sweep_applies_to_each_run_and_follows_from(load):
    runs = load(
        BASE + "runs: {b: {from: {run: a}, train.steps: 20}, a: {seed: 3}}\nsweep: {optimizer.lr: [3e-4, 1e-3]}"
    )
    assert list(runs) == ["a,lr=0.0003", "a,lr=0.001", "b,lr=0.0003", "b,lr=0.001"]
    assert (runs["b,lr=0.001"].origin.run, runs["b,lr=0.001"].seed) == ("a,lr=0.001", 3)


def test_a_table_of_runs_as_a_spreadsheet_saves_it(load):
    Path("runs.csv").write_bytes('\ufeffRun,seed,optimizer.betas\r\na,1,\r\n,,\r\nb, 2,"[0.8, 0.9]"\r\n'.encode())
    assert load(BASE + "runs: runs.csv") == load(
        BASE + "runs: {a: {seed: 1}, b: {seed: 2, optimizer.betas: [0.8, 0.9]}}"
    )
    Path("runs.csv").write_text("run;seed\na;1\n")
    with pytest.raises(UserError, match="comma-separated"):
        load(BASE + "runs: runs.csv")


@pytest.mark.parametrize(
    ("time", "minutes"), [("90", 90), ("1:30", 2), ("1:30:00", 90), ("2-3", 3060), ("1-0:5", 1445)]
)
def test_times_read_as_sbatch_reads_them(time, minutes):
    assert Resources(time=time).minutes == minutes


def test_every_setting_is_described():
    assert [key for key, field in settings_tree(SettingsFile) if not field.description] == []
