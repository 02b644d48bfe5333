"""The rewards in their real process."""

from contextlib import closing

import pytest
import trl.rewards

from training.engine.grpo.reward_functions import Call
from training.engine.grpo.rewards import Rewards
from training.engine.loop.feed import NoBatch
from training.settings.rewards import Reward, reward_columns


def scores(rewards, texts, prompt="Q", **fields):
    with closing(Rewards([Reward(**each) for each in rewards], 100)) as scorer:
        return scorer.score(Call(prompt, fields, texts, [[1] * len(text) for text in texts], 0, 0), lambda: None)


def test_the_built_in_ones():
    rewards = [
        {"function": "exact_match", "field": "sum"},
        {"function": "exact_match", "field": "sum", "pattern": r"= (\d+)"},
        {"function": "exact_match", "field": "more.names"},
        {"function": "exact_match", "field": "none"},
        {"function": "regex", "pattern": r"\d$"},
    ]
    texts = [" 12\n", "x = 3, so y = 12.", "= 12 or = 3", "twelve"]
    found = scores(rewards, texts, sum=12, more={"names": ["twelve", "12"]}, none=None)
    assert found == [[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1], [None] * 4, [1, 0, 1, 0]]
    assert reward_columns([Reward(**each) for each in rewards])[::2] == [
        *("reward_exact_match", "reward_exact_match_3", "reward_regex")
    ]


@pytest.mark.parametrize(
    ("right", "expected"),
    [(42.0, [1, 1, 0, 0]), (4.2, [0, 0, 1, 0]), ([" ", 42], [1, 0, 0, 0]), (" ", [None] * 4), ([], [None] * 4)],
)
def test_a_right_answer_as_a_table_stores_it(right, expected):
    assert scores([{"function": "exact_match", "field": "sum"}], ["42", "42.0", "4.2", ""], sum=right) == [expected]


@pytest.mark.slow
def test_a_call_does_not_depend_on_earlier_ones_nor_an_answer_on_its_neighbours(tmp_path):
    (tmp_path / "own.py").write_text(
        "def noisy(completions):\n    import torch\n    return torch.rand(len(completions)).tolist()\n"
        "def using_up(prompts, numbers):\n"
        "    return [each.pop() + len(prompt.pop()) for prompt, each in zip(prompts, numbers)]\n"
    )
    rewards = [{"function": f"{tmp_path}/own.py:{name}"} for name in ("noisy", "noisy", "using_up")]
    first, second, used_up = scores(rewards, ["a", "b"], [{"role": "user", "content": "Q"}], numbers=[1, 5])
    assert first == second and used_up == [7, 7]


@pytest.mark.slow
def test_those_of_trl_work_unchanged(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "from trl.rewards import think_format_reward, get_soft_overlong_punishment\n"
        "overlong = get_soft_overlong_punishment(20, 16)\n"
    )
    rewards = [{"function": f"{tmp_path}/theirs.py:{name}"} for name in ("think_format_reward", "overlong")]
    texts = ["<think>so</think> it is", "it just is"]
    assert scores(rewards, texts, [{"role": "user", "content": "Why?"}]) == [
        trl.rewards.think_format_reward([[{"content": text}] for text in texts]),
        [-1, -6 / 16],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1.0", "returned 1.0 in place of a list"),
        ("return [__import__('os')._exit(3) if each == 'b' else 0 for each in completions]", "ended its .* answer 'b'"),
        ("return [trainer_state.max_steps]", "may not use `max_steps`"),
        ("return [1 / (2 - len(completions))]", r"ZeroDivisionError.* answers \['a', 'b'\]"),
    ],
)
def test_a_failure_is_named(tmp_path, body, words):
    (tmp_path / "own.py").write_text(f"def reward(completions, trainer_state):\n    {body}\n")
    with pytest.raises(NoBatch, match=words):
        scores([{"function": f"{tmp_path}/own.py:reward"}], ["a", "b"])
