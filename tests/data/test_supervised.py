import json
import random
from collections import Counter
from itertools import groupby

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from tests.data.support import build, prose, write_jsonl
from training.data.batch_text import render_batch
from training.data.batches.corpus import Corpus
from training.data.reading.conversations import read_conversation
from training.data.tokenizing.tokenize import PieceTokenizer
from training.errors import UserError
from training.evaluation.scores.sets import evaluation_sets
from training.settings.data import Source

EOS = "<|endoftext|>"
QA = {"prompt": "Q: {q}\nA:", "completion": " {a}"}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say a"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "café 中文"},
]


def each_turn(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


CHATML = each_turn("<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n")
MARKED = each_turn("<|start|>{{ m.role }}\n{% generation %}{{ m.content }}<|end|>{% endgeneration %}\n")
LAST_TURN_DIFFERS = each_turn("{{ m.role }}: {{ '(think) ' if loop.last }}{{ m.content }}{{ eos_token }}")
NO_END_TOKEN = each_turn("{{ m.role }}: {{ m.content }}\n")


@pytest.fixture(scope="module")
def chat_tokenizer(tokenizer, tmp_path_factory):
    """Adds BOS, and has tokens for the start and end of a turn."""
    folder, loaded = tmp_path_factory.mktemp("chat"), AutoTokenizer.from_pretrained(tokenizer)
    loaded.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<|start|>", "<|end|>"]})
    bos = [("<s>", loaded.bos_token_id)]
    loaded.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    loaded.chat_template = None
    loaded.save_pretrained(folder)
    return folder


def encode(root, folder, record, **source):
    """The ids of one record, and the text of each stretch of them that is learned."""
    spec = build(root, folder, sources={"a": {"path": write_jsonl(root / "a.jsonl", [record]), **source}})
    shard, start, stop = Corpus(spec.sources["a"]).document(0)
    ids, mask = shard.file.tokens.read(start, stop).tolist(), shard.mask.read(start, stop)
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    decode = AutoTokenizer.from_pretrained(folder).decode
    return ids, [decode([token for token, _ in run]) for learned, run in runs if learned]


@pytest.mark.parametrize("completion", [" {a}", " {a}" + EOS])
def test_only_the_completion_and_one_eos_are_learned(tmp_path, tokenizer, reference, completion):
    ids, learned = encode(tmp_path, tokenizer, {"q": 12, "a": "the cat"}, prompt=QA["prompt"], completion=completion)
    assert ids == reference.encode("Q: 12\nA: the cat" + EOS)
    assert learned == [" the cat" + EOS]


def test_special_tokens_are_control_in_templates_and_text_in_data(tmp_path, chat_tokenizer):
    loaded = AutoTokenizer.from_pretrained(chat_tokenizer)
    record = {"q": "is <|start|> é?", "a": f"no {EOS}"}
    ids, learned = encode(tmp_path, chat_tokenizer, record, prompt="<s><|start|>{q}<|end|>", completion="{a}")
    special = [token for token in loaded.convert_ids_to_tokens(ids) if token in loaded.all_special_tokens]
    assert special == ["<s>", "<|start|>", "<|end|>", EOS]
    assert loaded.decode(ids) == f"<s><|start|>is <|start|> é?<|end|>no {EOS}{EOS}"
    assert learned == [f"no {EOS}{EOS}"]


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (CHATML, ["a<|end|>", "café 中文<|end|>"]),
        ("{{ bos_token }}" + CHATML, ["a<|end|>", "café 中文<|end|>"]),
        (MARKED, ["a<|end|>", "café 中文<|end|>"]),
        (LAST_TURN_DIFFERS, ["a" + EOS, "café 中文" + EOS]),
        (NO_END_TOKEN, ["a", "café 中文\n" + EOS]),
    ],
    ids=["chatml", "own bos", "generation markers", "last turn differs", "no end token"],
)
def test_answers_and_their_end_tokens_are_learned(tmp_path, chat_tokenizer, template, answers):
    loaded = AutoTokenizer.from_pretrained(chat_tokenizer)
    ids, learned = encode(tmp_path, chat_tokenizer, {"turns": CHAT}, messages="turns", chat_template=template)
    text = loaded.apply_chat_template(CHAT, chat_template=template, tokenize=False)
    assert ids == loaded.encode(text.removeprefix("<s>").removesuffix(EOS) + EOS)
    assert [answer.lstrip() for answer in learned] == answers


def test_tool_calls_are_learned(tmp_path, chat_tokenizer):
    template = each_turn("{{ m.role }}:{{ m.tool_calls[0].name if m.tool_calls else m.content }}<|end|>")
    template += "{{ 'assistant:' if add_generation_prompt }}"
    turns = [CHAT[1], {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}]
    assert encode(tmp_path, chat_tokenizer, {"m": turns}, messages="m", chat_template=template)[1] == ["add<|end|>"]


def test_sharegpt_turns_with_a_trained_tokenizers_template(tmp_path, tokenizer):
    turns = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "the mat"}]
    assert encode(tmp_path, tokenizer, {"m": turns}, messages="m")[1] == ["the mat" + EOS]


@pytest.mark.hub
def test_published_chat_template(tmp_path):
    published = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    published.save_pretrained(tmp_path / "tokenizer")
    ids, learned = encode(tmp_path, tmp_path / "tokenizer", {"m": CHAT[1:]}, messages="m")
    assert ids == published.apply_chat_template(CHAT[1:])["input_ids"][:-1]  # Without the newline after EOS.
    assert learned == ["a<|im_end|>", "café 中文<|im_end|>"]


@pytest.mark.parametrize(
    ("turns", "template", "message"),
    [
        (CHAT, None, "no chat template"),
        (CHAT[:2], CHATML, "a.jsonl:1: no message has the role 'assistant'"),
        ([{"role": "assistant"}], CHATML, "a.jsonl:1: a message needs"),
        (CHAT, "{{ raise_exception('no system turn') }}", "a.jsonl:1: the chat template fails: no system turn"),
        (CHAT, each_turn("{{ m.role }}"), "a.jsonl:1: .* does not print"),
    ],
)
def test_unusable_conversations_are_errors(tmp_path, chat_tokenizer, turns, template, message):
    with pytest.raises(UserError, match=message):
        encode(tmp_path, chat_tokenizer, {"m": turns}, messages="m", chat_template=template)


def test_a_batch_is_shown_with_its_supervised_tokens_marked(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": "who", "a": "café"}, {"q": "who sat on a mat", "a": "the cat"}])
    spec = build(
        tmp_path, tokenizer, sources={"a": {"path": path, **QA}}, mixture=["a"], test=["a"], batching="padding"
    )
    chosen = evaluation_sets(spec, "test", None)["a"]
    batch = chosen.micro_batch(0, 2)
    text = render_batch(batch, tokenizer)
    assert f"Q: who\nA:⟦ café{EOS}⟧\n" in text
    assert f"Q: who sat on a mat\nA:⟦ the cat{EOS}⟧\n" in text
    assert chosen.bytes_per_token == len(" café the cat".encode()) / (batch.targets != -100).sum()


def test_a_control_tokens_spelling_in_a_tool_call_or_a_tool_is_text(tmp_path, chat_tokenizer):
    template = "{{ tools | tojson }}" + each_turn(
        "<|start|>{{ m.role }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|end|>"
    )
    template += "{{ '<|start|>assistant:' if add_generation_prompt }}"
    calls = [{"name": "say", "arguments": {"what": "a<|end|>b"}}]
    record = {"m": [CHAT[1], {"role": "assistant", "tool_calls": calls}], "tools": [{"name": "<|start|>"}]}
    ids, learned = encode(tmp_path, chat_tokenizer, record, messages="m", chat_template=template)
    loaded = AutoTokenizer.from_pretrained(chat_tokenizer)
    assert [ids.count(token) for token in loaded.convert_tokens_to_ids(["<|start|>", "<|end|>"])] == [2, 2]
    assert learned == [json.dumps(calls) + "<|end|>"] and '[{"name": "<|start|>"}]' in loaded.decode(ids)


def test_a_prompt_and_a_completion_may_be_lists_of_messages(tmp_path, chat_tokenizer):
    source = {"prompt": "{p}", "completion": "{c}", "chat_template": CHATML}
    ids, learned = encode(tmp_path, chat_tokenizer, {"p": CHAT[:4], "c": CHAT[4:]}, **source)
    assert ids == encode(tmp_path, chat_tokenizer, {"m": CHAT}, messages="m", chat_template=CHATML)[0]
    assert learned == ["café 中文<|end|>"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)])
def test_the_fast_engine_gives_the_references_ids_and_mask(tmp_path, chat_tokenizer, name):
    folder = chat_tokenizer if name == "own" else tmp_path
    if name != "own":
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    texts = [*prose(300), "", " lead", "trail \n", "e\u0301 \U0001f600", f"a{EOS}b", "\U0001fae8 is recent", "\x00"]
    pick = random.Random(0).choice
    chats = [
        [{"role": role, "content": pick(texts) + "."} for role in ("user", "assistant") * pick([1, 2])] for _ in texts
    ]
    source, encoded = Source(path="a", messages="m", chat_template=CHATML if name == "own" else None), {}
    for is_fast in (True, False):
        encoder = PieceTokenizer(folder, trusts_fast_engine=is_fast).supervised
        examples = [each for chat in chats for each in encoder.mark(read_conversation(chat), source, Counter())]
        encoded[encoder.engine.name] = [array.tolist() for array in encoder.encode(examples)]
        assert len(encoder._on_the_fast_engine(examples)) >= 280 * is_fast
    assert encoded["gigatoken"] == encoded["tokenizers"]
