"""Whole GRPO runs, in real training jobs."""

import ast
import json
import os
import re
import signal
import statistics
from contextlib import nullcontext

import pytest

from tests.support.lab import edit, wait_until
from tests.support.prompts import GRPO, all_of, with_prompts
from training.errors import UserError
from training.launch import jobs
from training.plan.actions import PREPARATION

pytestmark = pytest.mark.slow


def held_in_step_6(lab):
    (lab.folder / "hold").touch()
    job = lab.start_job().job
    wait_until(lambda: (lab.folder / "reached").exists() or job.failure.exists(), "the sixth step")
    assert not job.failure.exists(), job.failure.read_text()
    return job


def test_metrics_and_inspect_say_what_the_answers_do(rewarded_lab, capsys):
    lab = rewarded_lab
    metrics, answers = lab.table("metrics.csv"), [row for row in lab.table("answers.csv") if row["step"] == "3"]
    scores = [json.loads(row["rewards"]) for row in answers]
    for row, score in zip(answers, scores, strict=True):
        assert score["vowels"] == pytest.approx(sum(map(json.loads(row["answer"]).count, "aeiou")) / 8, abs=0.01)
        assert float(row["reward"]) == score["vowels"] + (score["even"] or 0) / 2
    for metric, column in {"reward": "reward", "answer_tokens": "tokens", "cut_off": "cut_off"}.items():
        assert float(metrics[2][metric]) == pytest.approx(statistics.fmean(float(row[column]) for row in answers))
    assert float(metrics[0]["kl"]) == 0 < float(metrics[-1]["kl"])
    assert all(float(row["largest_logprob_gap"]) < 1e-4 and float(row["entropy"]) > 1 for row in metrics)
    assert [row["step"] for row in lab.table("evaluations.csv") if row["metric"] == "reward"] == ["4", "8"]

    assert lab.samerun("inspect", "--step", "3") == 0
    shown = capsys.readouterr().out
    assert re.findall(r"--- reward (\S+),", shown) == [f"{float(row['reward']):.4g}" for row in answers]
    assert json.loads(answers[0]["prompt"]) in shown
    assert lab.samerun("verify") == 0


def test_a_kill_a_stop_during_sampling_and_other_ranks_change_nothing(rewarded_lab, new_lab):
    lab = with_prompts(new_lab(GRPO | {"resources.devices_per_node": 2, "audit.every_steps": 3}))
    lab.set({"evaluation.inline": True, "monitor.norms_every_steps": 2})
    job = held_in_step_6(lab)
    os.kill(job.attempts()[-1].note("processes")["pids"][1], signal.SIGKILL)
    wait_until(lambda: len(job.attempts()) == 2, "the restart")
    (lab.folder / "reached").unlink()  # only now is none of the first attempt's rewards left to make it again
    wait_until((lab.folder / "reached").exists, "the sixth step again")
    jobs.stop([job])  # while the reward still holds the step up
    assert lab.spec().trajectory.resume_step() == 5

    (lab.folder / "hold").unlink()
    lab.set({"resources.devices_per_node": 3})
    lab.run_to_results()
    assert all_of(lab) == all_of(rewarded_lab)
    assert [each["ranks"] for each in lab.manifest()["allocations"]] == [2, 2, 3]


def test_a_job_that_is_warned_of_its_time_limit_at_once_still_takes_a_step(rewarded_lab, new_lab, faults):
    lab = with_prompts(new_lab(GRPO))
    faults.set_trap("open", r"\.records$", signal.SIGUSR2)
    lab.run_to_results()
    assert [each["last_step"] for each in lab.manifest()["allocations"]] == [1, 8]
    assert all_of(lab) == all_of(rewarded_lab)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", r"raised ZeroDivisionError: division by zero \(line \d+, in vowels\)"),
        ("nan", "returned nan"),
        ("hang", "gave no result in 0.1 minutes"),
    ],
)
def test_a_failing_reward_is_named_and_no_step_is_lost(rewarded_lab, new_lab, fault, words):
    """Step 5 has been saved for its evaluation, but without the optimizer."""
    changes = {"resources": {"devices_per_node": 1 + (fault == "raise")}, "evaluation.every_steps": 5}
    lab = with_prompts(new_lab(GRPO | changes | ({"resources.hang_minutes": 0.1} if fault == "hang" else {})))
    lab.set({"resources.device": "cpu"})
    (lab.folder / fault).touch()
    with pytest.raises(UserError, match=f"rewards.py:vowels {words}") as failure:
        lab.run()
    prompt, answer = map(
        ast.literal_eval, re.search(r"prompt (.+) and the answer ('.*'|\".*\")", str(failure.value)).groups()
    )
    sixth = [row for row in rewarded_lab.table("answers.csv") if row["step"] == "6"]
    [group] = {row["group"] for row in sixth if row["prompt"] == json.dumps(prompt)}
    assert len(answer) % 2 and answer in [json.loads(row["answer"]) for row in sixth if row["group"] == group]
    assert (lab.spec().trajectory.resume_step(), lab.attempts()) == (5, 2)  # as any error, it gets a second try
    if fault == "nan":
        (lab.folder / fault).unlink()
        lab.run_to_results()
        assert all_of(lab)[:3] == all_of(rewarded_lab)[:3]


def test_an_edit_of_a_reward_makes_the_run_stale(rewarded_lab):
    edit(rewarded_lab.folder / "rewards.py", "FOLDER = ", "# a comment\nFOLDER = ")
    assert "train" not in {action.stage for action in rewarded_lab.stale()}
    edit(rewarded_lab.folder / "rewards.py", "aeiou", "xyz")
    assert "train" in {action.stage for action in rewarded_lab.stale()}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"objective.rewards": [{"function": "exact_match", "field": "sum"}]}, "0.field: no field 'sum'; .* number"),
        ({"objective.rewards": [{"function": "other.py:needs"}]}, "missing a required argument: 'solution'"),
        ({"objective.max_new_tokens": 28}, "longer than 32 with objective.max_new_tokens"),
        ({"objective.group_size": 2, "train.global_batch_size": 9}, "multiple of objective.group_size"),
        ({"data.sources.asked.completion": "{number}"}, "grpo needs prompts alone"),
        ({"objective": {"name": "cross_entropy"}}, "`prompt` and `completion` go together"),
    ],
)
def test_a_mistake_is_refused_before_training(new_lab, changes, words):
    lab = with_prompts(new_lab(GRPO))
    (lab.folder / "other.py").write_text("def needs(completions, solution, **_):\n    return solution\n")
    lab.set(changes)
    with pytest.raises(UserError, match=words):
        lab.run(PREPARATION)


SUPERVISED = {
    "objective": {"name": "cross_entropy"},
    "data.sources.text": {"path": "train.jsonl"},
    "data.mixture": ["text"],
}


@pytest.mark.parametrize(("first", "is_refused"), [({}, False), ({"seed": 7}, True), (SUPERVISED, True)])
def test_the_kl_term_is_never_against_a_model_from_before_the_chain(new_lab, first, is_refused):
    lab = with_prompts(new_lab(GRPO | {"objective.beta": 0, "seed": 1}))
    second = {"from": {"run": "first", "load": "all"}, "train.steps": 10, "seed": 1, "data.mixture": ["asked"]}
    second |= {"objective": GRPO["objective"] | {"beta": 0}}
    third = {"from": {"run": "second", "load": "all"}, "train.steps": 12, "objective.beta": 0.1}
    lab.set({"runs": {"first": first, "second": second, "third": third}})
    with pytest.raises(UserError, match="beta holds the model") if is_refused else nullcontext():
        assert lab.stale()


def test_a_halving_keeps_the_higher_reward_with_lora_on_chats(new_lab):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
    source = {"path": "chats.jsonl", "messages": "chat", "chat_template": template}
    rewards = [{"function": "chat.py:short"}, {"function": "regex", "pattern": "^$", "weight": 0}]
    lab = new_lab(GRPO | {"data.sources": {"chats": source}, "objective.rewards": rewards, "peft": {"rank": 4}})
    lab.set({"sweep": {"optimizer.lr": [1e-9, 0.05]}, "halving": {"at_steps": [6]}, "objective.beta": 0.001})
    chats = [[{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": "secret"}] for n in range(99)]
    (lab.folder / "chats.jsonl").write_text("".join(json.dumps({"chat": chat}) + "\n" for chat in chats))
    (lab.folder / "chat.py").write_text(
        "def short(prompts, completions, **_):\n"
        "    assert [message['role'] for message in prompts[0] + completions[0]] == ['user', 'assistant']\n"
        "    return [-len(each[0]['content'].encode()) for each in completions]\n"
    )
    lab.snakemake()
    runs = sorted(folder.name for folder in (lab.results / "runs").iterdir())
    at_6 = {run: next(row for row in lab.table("evaluations.csv", run) if row["step"] == "6") for run in runs}
    worse, better = sorted(runs, key=lambda run: float(at_6[run]["value"]))
    assert at_6[worse]["metric"] == "reward" and at_6[worse]["value"] != at_6[better]["value"]
    assert (lab.manifest(worse)["state"], lab.manifest(better)["state"]) == ("halved", "finished")
    assert "its validation reward was" in lab.manifest(worse)["message"]
