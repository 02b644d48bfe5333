"""Sweeps, formulas and overrides: each does what it says, or says that it cannot."""

import re
from pathlib import Path

import pytest
import yaml

from training.cli.bundle import _one_file
from training.errors import UserError
from training.settings.experiment import load_experiment
from training.settings.guard import refuse_endless_files
from training.settings.overrides import parse_overrides

ROOT = Path(__file__).parents[2]
TWO_RUNS = "runs: {baseline: {}, fast: {optimizer.lr: 0.1}}"
SIZES = """
sweep:
  size:
    s: {train.clip_norm: 2, model: {settings: {hidden_size: 32, num_attention_heads: 2}}}
    l: {train.clip_norm: 2, model.settings.hidden_size: 64}
  seed: [1, 2]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The default experiment, extended by each text in turn, and then the words of --config."""
    monkeypatch.chdir(tmp_path)

    def load(texts, *words):
        path = ROOT / "config.yaml"
        for number, text in enumerate([texts] if isinstance(texts, str) else texts):
            parent, path = path, Path(f"{number}.yaml")
            path.write_text(f"extends: {parent}\n{text}")
        return load_experiment([path], parse_overrides(words))

    return load


def test_named_groups_move_several_settings_together(load):
    study = load(SIZES)
    shapes = {name: run.model.settings for name, run in study.runs.items()}
    assert {name: (shape["hidden_size"], shape["num_attention_heads"]) for name, shape in shapes.items()} == {
        "size=s,seed=1": (32, 2),
        "size=s,seed=2": (32, 2),
        "size=l,seed=1": (64, 4),
        "size=l,seed=2": (64, 4),
    }
    assert study.swept == ["model.settings.hidden_size", "seed"]


def test_formulas_give_the_settings_that_one_would_write_by_hand(load):
    text = """
model:
  settings:
    intermediate_size: {$formula: 8 / 3 * model.settings.hidden_size}
    num_key_value_heads: {$formula: model.settings.num_attention_heads}
    num_attention_heads: {$formula: "max(2, model.settings.hidden_size // 64)"}
optimizer: {lr: {$formula: 0.03 * (model.settings.hidden_size / 96) ** -0.5}, betas: [{$formula: 0.1 + 0.2}, 0.9]}
sweep: {model.settings.hidden_size: [96, 384]}
"""
    by_hand = """
model: {settings: {hidden_size: 384, intermediate_size: 1024, num_attention_heads: 6, num_key_value_heads: 6}}
optimizer: {lr: 0.015, betas: [0.3, 0.9]}
"""
    found, expected = load(text).runs["hidden_size=384"].as_written(), load(by_hand).runs["main"].as_written()
    assert yaml.safe_dump(found) == yaml.safe_dump(expected)  # as text, in which 6.0 is not 6
    assert load(text, "optimizer={lr: 0.5}").runs["hidden_size=96"].optimizer.lr == 0.5
    later = load("runs: {a: {}, b: {from: {run: a, step: 150}, train.steps: {$formula: from.step + 10}}}")
    assert later.runs["b"].train.steps == 160


def test_text_is_never_a_formula(load):
    lines = ["export A=${HOME}", "{$formula: seed}", "$formula", "=seed"]
    assert load(yaml.safe_dump({"resources": {"setup": lines}})).runs["main"].resources.setup == lines


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("hidden_size * 2", "hidden_size is not written"),
        ("seed + 1", "circle: seed -> seed"),
        ("name * 2", "name is 'demo', not a number"),
        ("1 / (train.steps - 200)", "divides by zero"),
        ("9 ** 9 ** 9", "too large"),
        ("(-1) ** 0.5", "cannot work out"),
        ("open(name).read()", "cannot work out"),
        ("3 *", "cannot work out"),
        ("max(1, 2)", "in quotes"),
        ("train.steps / 3", "should be a valid integer"),
    ],
)
def test_a_faulty_formula_is_named(load, formula, message):
    with pytest.raises(UserError, match=f"^0.yaml:2: seed: .*{re.escape(message)}"):
        load(f"seed: {{$formula: {formula}}}")


def test_null_removes_an_entry(load):
    assert list(load(TWO_RUNS, "runs={baseline: null}").runs) == ["fast"]
    assert list(load(TWO_RUNS, "runs.fast=null").runs) == ["baseline"]
    assert list(load([TWO_RUNS, "runs: {fast: null, new: null}"]).runs) == ["baseline", "new"]
    assert load([TWO_RUNS, "runs:\n  fast:"]).runs["fast"].optimizer.lr == 3e-3
    assert list(load(SIZES, "sweep={seed: null}", "sweep={size: {l: null}}").runs) == ["size=s"]
    assert list(load("data: {sources: {docs: null, own: {path: a.txt}}}").runs["main"].data.sources) == ["own"]


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["train: {batch_ramp: {0: 4, 50: 16}}", "train: {batch_ramp: {0: 8, 10: 32}}"], []),
        (["train: {batch_ramp: {0: 4, 50: 16}}"], ["train={batch_ramp: {0: 8, 10: 32}}"]),
        (["runs: {main: {train.batch_ramp: {0: 4, 50: 16}}}"], ["runs={main: {train.batch_ramp: {0: 8, 10: 32}}}"]),
    ],
)
def test_a_ramp_is_replaced_whole(load, texts, words):
    train = load(texts, *words).runs["main"].train
    assert (train.batch_ramp, train.global_batch_size) == ({0: 8, 10: 32}, 32)


def test_a_length_replaces_an_inherited_one_also_through_a_bundle(load):
    text = "runs: {a: {}, b: {train.flops: 1e9}, c: {train.flops: 1e9, train: {steps: 200}}}"
    runs = load(text).runs
    assert [(run.train.steps, run.train.flops) for run in runs.values()] == [(200, None), (None, 1e9), (200, 1e9)]
    Path("bundled.yaml").write_text(yaml.safe_dump(_one_file({name: run.as_written() for name, run in runs.items()})))
    assert [run.as_written() for run in load_experiment([Path("bundled.yaml")]).runs.values()] == [
        run.as_written() for run in runs.values()
    ]
    for text, lengths in {"train: {tokens: 1e9}": (None, 1e9), "train: {tokens: 1e9, steps: 7}": (7, 1e9)}.items():
        train = load(text).runs["main"].train
        assert (train.steps, train.tokens) == lengths
    assert load("train: {flops: 1e9}", "train={steps: 5}").runs["main"].train.flops is None
    assert load("sweep: {schedule.warmup_ratio: [0.1]}").runs["warmup_ratio=0.1"].schedule.warmup_steps is None


@pytest.mark.parametrize(
    ("text", "word", "message"),
    [
        (TWO_RUNS, "runs={basline: null}", "no such entry to remove; there are baseline, fast"),
        (TWO_RUNS, "runs={baseline: null, fast: null}", "no run is left"),
        (TWO_RUNS, "runs={baseline: {}}", "runs.baseline: {} has no effect"),
        (TWO_RUNS, "runs={fast: {optimizer: {lr: 1}}}", "optimizer.lr: has no effect, because 0.yaml:2 replaces it"),
        (SIZES, "sweep={}", "sweep: {} has no effect"),
        (SIZES, "seed=1", "seed: has no effect, because 0.yaml:7 replaces it"),
        (SIZES, "train={clip_norm: null}", "train.clip_norm: has no effect"),
        ("sweep: {train.flops: [1e9]}", "train={steps: 5}", "train.steps: has no effect, because 0.yaml:2"),
        ("", "schedule={cooldown_steps: 5}", "has no effect, because schedule.name is cosine"),
        ("runs: runs.csv", "runs={baseline: null}", "the runs are the rows of runs.csv"),
        ("", 'sweep={"model.settings.hidden_size,seed": [[8, 1]]}', "to move several settings together"),
        ("", "extends=other.yaml", "belongs in a file"),
        ("", "sweep={optimizer: {lr: [1, 2]}}", "one dotted key, such as optimizer.lr"),
    ],
)
def test_an_override_without_effect_is_refused(load, text, word, message):
    with pytest.raises(UserError, match=f"^--config: .*{re.escape(message)}"):
        load(text, word)


@pytest.mark.parametrize(
    ("texts", "warning"),
    [
        ([SIZES, "seed: 5"], "1.yaml:2: seed: has no effect, because 0.yaml:7 replaces it"),
        (["runs: {a: {seed: 3}}\nsweep: {seed: [1]}"], "0.yaml:2: seed: has no effect, because 0.yaml:3 replaces it"),
        (["sweep:\n optimizer.lr: [1]\n optimizer: [{lr: 2}]"], "0.yaml:3: optimizer.lr: has no effect"),
        (["sweep: {schedule.cooldown_steps: [5, 9]}"], "0.yaml:2: schedule.cooldown_steps: has no effect, because sch"),
    ],
)
def test_in_a_file_it_gets_a_warning(load, capsys, texts, warning):
    load(texts)
    [line] = capsys.readouterr().err.splitlines()
    assert warning in line


def test_overrides_that_change_a_run_pass_in_silence(load, capsys):
    load(TWO_RUNS, "optimizer={lr: 1}", "train={tokens: 1e4}", "schedule={name: constant, min_lr: 0}")
    load("seed: 5" + SIZES, "train={tokens: 1e9, steps: null}", "rollback={}")
    load("runs: {a: {}, b: {schedule.name: wsd}}\nsweep: {schedule.cooldown_steps: [5, 9]}")
    for path in sorted(ROOT.glob("experiments/*.yaml")):
        Path("config.yaml").write_text((ROOT / "config.yaml").read_text())
        load_experiment([path])
    assert capsys.readouterr().err == ""


def test_an_option_that_snakemake_would_drop_is_refused():
    refuse_endless_files(["all", "--config", "seed=1", "name=a", "-n"])
    with pytest.raises(SystemExit, match="--config seed=1: Snakemake drops it"):
        refuse_endless_files(["all", "--config", "seed=1", "-C", "name=a"])


@pytest.mark.parametrize(
    "text",
    [
        "model: {architecture: net.py:Net, settings: {width: 8}}",
        "runs: {main: {model: {architecture: net.py:Net, settings: {width: 8}}}}",
        "model: {architecture: net.py:Net}\nruns: {main: {model.settings: {width: 8}}}",
        ["model: {architecture: a.py:A, settings: {width: 8}}", "model: {architecture: net.py:Net, settings: {}}"],
    ],
)
def test_a_class_of_your_own_inherits_no_settings_of_a_llama(load, capsys, text):
    assert load(text).runs["main"].model.settings == {"width": 8}
    assert capsys.readouterr().err == ""
