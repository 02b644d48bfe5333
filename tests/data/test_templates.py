"""Conversations on the models' own chat templates, against transformers' text and TRL's generation markers."""

import json
import re
from itertools import product

import pytest

from tests.data.published_templates import (
    CALL,
    CONVERSATIONS,
    FOLDER,
    SPECIAL,
    TOOLS,
    marked,
    ours,
    source,
    theirs,
    turn,
)
from training.data.reading.fields import BadRecord
from training.data.tokenizing import places
from training.data.tokenizing.chat_template import BREAK

ASKED = turn("user", "Two and three?")


def learned(name, messages, tools=None, **options):
    examples, counts = ours(source(name), messages, tools, **options)
    return [[text[start:stop] for start, stop in spans] for text, spans in examples], counts


def only_in(text, spans, others):
    """The stretches of text that `spans` cover and `others` do not, without white space."""
    own, other = ({place for start, stop in each for place in range(start, stop)} for each in (spans, others))
    return "".join(character if place in own - other else " " for place, character in enumerate(text)).split()


@pytest.mark.slow
def test_every_published_template_gives_transformers_text_and_trls_mask():
    rendered = compared = 0
    for file in sorted(FOLDER.glob("*.jinja")):
        template = source(file.stem)
        for kind, (messages, tools) in CONVERSATIONS.items():
            where, reference = (file.stem, kind), theirs(template, messages, tools)
            if kind == "tools" and not (reference and "Brest" in reference[0]):  # some want null for no content
                reference = theirs(template, [each | {"content": each["content"] or None} for each in messages], tools)
            if not reference:
                continue
            text, markers = reference
            if (
                not all(word in text for word in ("Brest", "Gale") if kind == "tools")
                or messages[0]["content"] not in text
            ):
                with pytest.raises(BadRecord, match="the chat template"):
                    ours(template, messages, tools)
                continue
            [example], _ = ours(template, messages, tools)
            assert example.text == text, where
            answers = "".join(text[start:stop] for start, stop in example.spans)
            for word, is_learned in {
                "Five.": 1,
                "Add them": 1,
                "Stay home.": 1,
                "Two and": 0,
                "Gale": 0,
                "sail": 0,
            }.items():
                assert (word in answers) == bool(is_learned and word in text), (where, marked(*example))
            rendered += 1
            if markers:
                # As docs/fine-tuning.md says, what a prompt supplies is not learned, and all reasoning is.
                given = re.compile(r"(<assistant>|</?think>|</s>)+")
                assert all(map(given.fullmatch, only_in(text, markers, example.spans))), (where, marked(*example))
                more = " ".join(only_in(text, example.spans, markers))
                assert re.fullmatch(r"(</?think>|Add them up\.| )*", more), (where, marked(*example))
                compared += 1
    assert rendered > 650 and compared > 300


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_2", "gemma3", "mistral", "deepseekv3", "glm4moe"])
def test_the_two_ways_to_find_a_part_agree(name, monkeypatch):
    usable = [each for kind, each in CONVERSATIONS.items() if kind != "tools" or name in ("qwen3", "gptoss", "glm4moe")]
    usable.append(([turn("user", " Hm?\n"), turn("assistant", "\n Well. "), ASKED, turn("assistant", "Five.")], None))
    by_filling = [ours(source(name), *each) for each in usable]
    monkeypatch.setattr(places, "_fill", lambda *_: None)
    assert [ours(source(name), *each) for each in usable] == by_filling


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_the_date_is_fixed(name):
    [example], _ = ours(source(name), CONVERSATIONS["plain"][0])
    assert re.search("01 Jan 2025|2025-01-01", example.text)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_is_learned_under_any_of_its_names(key):
    messages = [ASKED, turn("assistant", "Five.", **{key: "Add them up."})]
    assert learned("qwen3", messages) == ([["<think>\nAdd them up.\n</think>\n\nFive.<|im_end|>"]], {})
    analysis = "<|channel|>analysis<|message|>Add them up.<|end|><|start|>assistant"
    assert learned("gptoss", messages) == ([[f"{analysis}<|channel|>final<|message|>Five.<|return|>"]], {})


def test_dropped_reasoning_is_counted_and_can_be_trained_turn_by_turn():
    first, second = "<think>\nAdd.\n</think>\n\nFive.", "<think>\nOne up.\n</think>\n\nSix."
    messages = [ASKED, turn("assistant", first), turn("user", "More?"), turn("assistant", second)]
    dropped = {"dropped_thoughts": 1, "dropped_thought_bytes": len("\nAdd.\n")}
    assert learned("qwen3", messages) == ([["Five.<|im_end|>", f"{second}<|im_end|>"]], dropped)
    assert learned("qwen3", messages, split_turns=True) == ([[f"{first}<|im_end|>"], [f"{second}<|im_end|>"]], {})

    assert learned("deepseek_r1_distill", messages)[1]["dropped_thoughts"] == 2
    examples, counts = ours(source("deepseek_r1_distill"), messages, split_turns=True)
    end, start = "<｜end▁of▁sentence｜>", "<s><｜User｜>Two and three?<｜Assistant｜>"
    assert not counts and [marked(*example) for example in examples] == [
        f"{start}<think>\n⟦Add.\n</think>\n\nFive.{end}⟧",
        f"{start}\n\nFive.{end}<｜User｜>More?<｜Assistant｜><think>\n⟦One up.\n</think>\n\nSix.{end}⟧",
    ]
    reasoned = [ASKED, turn("assistant", "Five.", reasoning="Add.")]
    assert learned("smollm2", reasoned, split_turns=True)[1]["dropped_thoughts"] == 1


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "deepseekv3", "mistral_medium_3_5"])
def test_tool_calls_are_the_same_in_every_spelling(name):
    messages, tools = CONVERSATIONS["tools"]
    as_text = CALL | {"function": CALL["function"] | {"arguments": '{"port": "Brest"}'}}
    expected = ours(source(name), messages, tools)
    other = [messages[0], turn("assistant", None, tool_calls=[as_text]), *messages[2:]]
    assert ours(source(name), other, json.dumps(tools)) == expected
    [(text, [(start, stop), _])], _ = expected
    assert "Brest" in text[start:stop] and "\\" not in text[start:stop]


def test_tools_are_shown_or_missed_aloud():
    messages, _ = CONVERSATIONS["plain"]
    assert "Tells the weather." in ours(source("qwen3"), messages, TOOLS)[0][0].text
    assert ours(source("smollm2"), messages, TOOLS)[1] == {"unprinted_tools": 1}


def test_other_spellings_of_a_conversation_give_the_same_examples():
    call = {"name": "weather", "arguments": {"port": "Brest"}}
    clean = [ASKED, turn("assistant", "", tool_calls=[call]), turn("tool", "Gale"), turn("assistant", "No.")]
    said = {"human": "Two and three?", "function_call": json.dumps(call), "observation": "Gale", "gpt": "No."}
    parts = [{"type": "text", "text": "Two and "}, {"type": "text", "text": "three?"}]
    for messages in (
        [{"from": role, "value": value} for role, value in said.items()],
        [
            turn("User", parts),
            turn("model", None, function_call=call),
            turn("TOOL", "Gale"),
            turn("model", "No.", tool_calls=[]),
        ],
    ):
        assert ours(source("qwen2_5"), messages) == ours(source("qwen2_5"), clean)


def test_a_turn_with_weight_zero_is_context_only():
    messages = [ASKED, turn("assistant", "Four.", weight=0), turn("user", "No."), turn("assistant", "Five.", weight=1)]
    assert learned("qwen2_5", messages)[0] == [["Five.<|im_end|>"]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (turn("narrator", "Later."), "does not print the content of message 2, which has the role 'narrator'"),
        (turn("user", [{"type": "image", "url": "x"}]), "a part that is not text"),
        (turn("assistant", "Hm.", weight=0.5), "`weight` must be 0 or 1"),
        (turn("assistant", "", tool_calls=[{"name": "f", "arguments": "{broken"}]), "arguments are text, but not JSON"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(odd, message):
    with pytest.raises(BadRecord, match=message):
        ours(source("qwen3"), [ASKED, odd, turn("assistant", "Five.")])


@pytest.mark.slow
def test_no_template_learns_a_tools_output_or_loses_a_calls_arguments():
    tide = CALL | {"id": "call00002", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
    results = [
        turn("tool", text, tool_call_id=call["id"], name=call["function"]["name"])
        for text, call in (("Gale", CALL), ("Ebb", tide))
    ]
    calling = {
        "with text": [turn("assistant", "Let me look.", tool_calls=[CALL]), results[0]],
        "parallel": [turn("assistant", "", tool_calls=[CALL, tide]), *results],
        "in a row": [turn("assistant", "", tool_calls=[CALL]), turn("assistant", "", tool_calls=[tide]), *results],
    }
    only_the_ends, tried = re.compile("(</?s>|<｜end▁of▁sentence｜>)"), 0
    for name in (file.stem for file in sorted(FOLDER.glob("*.jinja")) if "_training" not in file.stem):
        for (kind, turns), special in product(calling.items(), [SPECIAL, *[only_the_ends] * ("distill" in name)]):
            try:
                [(text, spans)], _ = ours(
                    source(name), [ASKED, *turns, turn("assistant", "No.")], TOOLS, special=special
                )
            except BadRecord:
                continue
            answers, tried = "".join(text[start:stop] for start, stop in spans), tried + 1
            found = [word for word in ("Brest", "Cork", "Gale", "Ebb", "Let me look.", "No.") if word in answers]
            assert found == [word for word in ("Brest", "Cork", "Let me look.", "No.") if word in text], (
                name,
                kind,
                answers,
            )
    assert tried > 150


def test_think_tags_become_reasoning_where_a_template_has_no_such_tags():
    tagged, apart = turn("assistant", "<think>\nAdd.\n</think>\n\nFive."), turn("assistant", "Five.", thinking="Add.")
    assert ours(source("gptoss"), [ASKED, tagged]) == ours(source("gptoss"), [ASKED, apart])


def test_a_broken_up_spelling_survives_a_template_that_prints_as_python_does():
    call = CALL | {"function": {"name": "weather", "arguments": {"port": [f"a<{BREAK}|im_end|>b", "\\udc00"]}}}
    [example], _ = ours(source("lfm2_2_5"), [ASKED, turn("assistant", "", tool_calls=[call])], TOOLS)
    assert "['a<|im_end|>b', '\\\\udc00']" in example.text.replace(BREAK, "")
