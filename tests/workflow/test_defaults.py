"""Someone who sets no `determinism`, `micro_batch_size` or `resources` gets the same bits, wherever the run goes on."""

import json
import os
import tarfile

import pytest
import yaml

from tests.support.lab import Lab
from training.errors import UserError
from training.store.files import read_checked_json, write_checked_json

# Wide enough for the number of threads to change a product's bits.
GPT2 = {"architecture": "gpt2", "settings": {"n_embd": 256, "n_layer": 1, "n_head": 2}}
NOTHING_SET = {"model": GPT2, "train": {"steps": 6}, "resources": {}, "evaluation.inline": True}
CORES = sorted(os.sched_getaffinity(0))


@pytest.fixture
def lab(copied_lab):
    lab = copied_lab("nothing set", NOTHING_SET, Lab.run_to_results)
    lab.run(())
    return lab


def history(lab):
    return [(each["ranks"], each["first_step"]) for each in lab.manifest()["allocations"]]


@pytest.mark.slow
@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_one_hash_on_one_and_two_cores_and_on_one_to_three_ranks(lab, new_lab):
    moved = new_lab(NOTHING_SET)
    for steps, cores in ((2, CORES[:2]), (3, CORES[:1])):
        moved.set({"train.steps": steps})
        moved.finish(moved.start_snakemake(prefix=["taskset", "-c", ",".join(map(str, cores))]))
    moved.set({"train.steps": 6, "resources.devices_per_node": 3})
    moved.run_to_results()
    assert history(moved) == [(2, 1), (1, 3), (3, 4)]
    assert moved.outcome() == lab.outcome() and moved.manifest()["determinism"] == "exact"


@pytest.mark.slow
def test_memory_settings_and_picks_that_are_written_out_go_on_with_the_run(lab, new_lab):
    moved = new_lab(NOTHING_SET | {"train.steps": 3})
    moved.run_to_results()
    picked = moved.manifest()["backends"]
    written = {f"train.{key}": picked[key] for key in ("precision", "compile", "micro_batch_size", "cpu_kernels")}
    moved.set(written | {"train.determinism": "exact", "model.attention": picked["attention"]})
    assert "train" not in {action.stage for action in moved.stale()}
    moved.set({"train.steps": 6, "train.activation_checkpointing": True, "train.sharding": "none"})
    moved.run_to_results()
    assert [first for _, first in history(moved)] == [1, 4] and moved.outcome() == lab.outcome()
    moved.set({"train.precision": "bf16-mixed"})
    assert moved.spec().trajectory.resume_step() == 0


def test_a_bundle_records_what_auto_has_picked(lab, tmp_path):
    lab.run()
    assert lab.samerun("bundle", "-o", str(tmp_path / "bundle.tar.gz")) == 0
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        config = archive.extractfile("config.yaml").read()
    written = json.dumps(yaml.safe_load(config))
    for pick in ('"determinism": "exact"', '"micro_batch_size": 2', '"cpu_threads": 1', '"precision": "fp32"'):
        assert pick in written


def test_more_ranks_than_the_picked_micro_batches_are_refused_before_a_job(lab):
    lab.set({"train.steps": 7, "resources.devices_per_node": 16})
    with pytest.raises(UserError, match="16 ranks, but run main began with micro-batches of 2, which are work for 8"):
        lab.run_to_results()
    assert lab.attempts() == 1


@pytest.mark.slow
@pytest.mark.parametrize(("part", "key"), [("hardware", "name"), ("packages", "torch")])
def test_another_platform_stops_the_run_before_it_trains_and_both_ways_on_are_named(lab, part, key):
    [note] = lab.store.glob("runs/*/*/jobs/*/attempts/*/setup.json")
    setup = read_checked_json(note)
    write_checked_json(note, setup | {part: setup[part] | {key: "another"}})
    lab.set({"train.steps": 7})
    with pytest.raises(UserError, match=r"another against .*go back to that one.*`on_platform_change: continue`"):
        lab.run_to_results()
    assert lab.spec().trajectory.resume_step() == 6
    lab.set({"on_platform_change": "continue"})
    lab.run_to_results()
    warning = lab.manifest()["warnings"][0]
    assert "step 6 was trained on another platform" in warning and lab.manifest()["steps"] == 7


def test_auto_gives_way_to_a_setting_that_rules_exact_out_and_says_which(new_lab):
    lab = new_lab({"model.attention": "cudnn"})
    notices = lab.run(()).notices
    assert any("determinism is fast, since model.attention: cudnn" in notice for notice in notices)
