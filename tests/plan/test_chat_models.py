"""Which runs count as chat models, whose tasks and samples go through the template."""

import json

import pytest

ASKED = [{"role": "user", "content": "Q"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in "AB")
RECORD = {"chat": ASKED + YES, "asked": ASKED, "yes": YES, "no": NO, "q": "Q", "a": "A", "b": "B"}
DPO = {"objective": {"name": "dpo"}}
REWARDED = {"objective": {"name": "grpo", "rewards": [{"function": "regex", "pattern": "."}], "max_new_tokens": 4}}


@pytest.mark.parametrize(
    ("reading", "objective", "is_chat_model"),
    [
        ({"messages": "chat"}, {}, True),
        ({"prompt": "{asked}", "completion": "{yes}"}, {}, True),
        ({"prompt": "{q}", "completion": "{a}"}, {}, False),
        ({"prompt": "{q}", "chosen": "{yes}", "rejected": "{no}"}, DPO, True),
        ({"prompt": "{q}", "chosen": "{a}", "rejected": "{b}"}, DPO, False),
        ({"messages": "chat"}, REWARDED, True),
        ({"prompt": "{asked}"}, REWARDED, True),
        ({"prompt": "{q}"}, REWARDED, False),
        ({"text": "q"}, {}, False),
    ],
)
def test_the_records_decide(new_lab, reading, objective, is_chat_model):
    data = {"sources": {"own": {"path": "own.jsonl", **reading}}, "sequence_length": 32}
    lab = new_lab({"data": data, "train": {"steps": 2, "global_batch_size": 8}} | objective)
    (lab.folder / "own.jsonl").write_text("\n" + json.dumps(RECORD) + "\n")
    assert lab.spec().engine.is_chat_model == is_chat_model
