import json
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from tests.data.support import build, data_files, expected_ids, prose, tokenized, write_jsonl
from training.data.batches.shards import read_summary
from training.data.tokenizing import engines, writer
from training.data.tokenizing.pipeline import PIPELINE_FILE, load_pipeline
from training.data.tokenizing.train import train_tokenizer
from training.errors import UserError
from training.launch.stages.tokenize import load_tokenizer
from training.settings.data import Source, TokenizerTraining

# Among them: bytes that SmolLM2 lacks, a letter of Unicode 17, and Pythia's added tokens.
FRAGMENTS = [
    " ",
    "  ",
    " " * 30,
    "\n",
    "\r\n",
    "\t",
    "\x0b",
    "\x0c",
    "\x00",
    "\x04",
    "\x85",
    "\xa0",
    "\u2028",
    "\ufeff",
]
FRAGMENTS += ["a", "The", "'s", "'LL", "'", "1", "2345", "½", "٣", "!?", "é", "e\u0301", "ﬁ", "中文", "हिन्दी", "👩‍🔬"]
FRAGMENTS += ["\U00016ea2", "\u1dfa", "=" * 200, "<|endoftext|>", "<|im_start|>", "|||EMAIL_ADDRESS|||"]


def awkward(count):
    rng = random.Random(0)
    return [text for _ in range(count) if (text := "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 8)))).strip()]


def engine_of(root):
    [entry] = (root / ".store").iterdir()
    return read_summary(str(entry))["engine"]


def test_ids_are_those_of_transformers(tmp_path, tokenizer, reference):
    texts = awkward(1000)
    ids = tokenized(tmp_path, tokenizer, path=write_jsonl(tmp_path / "a.jsonl", texts))
    assert ids == expected_ids(reference, texts)
    assert all(document.count(reference.eos_token_id) == 1 for document in ids)
    assert engine_of(tmp_path) == "gigatoken"


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("openai-community/gpt2", "gigatoken"),
        ("HuggingFaceTB/SmolLM2-135M", "gigatoken"),
        ("EleutherAI/pythia-70m", "gigatoken"),
        ("google-t5/t5-small", "tokenizers"),
    ],
)
def test_ids_of_published_tokenizers(tmp_path, name, engine):
    published = AutoTokenizer.from_pretrained(name)
    published.save_pretrained(tmp_path / "tokenizer")
    texts = [*list(topics.values())[:15], *awkward(2000)]
    path = write_jsonl(tmp_path / "a.jsonl", [*texts, f"a {published.eos_token} b"])
    *ids, spelled_out = tokenized(tmp_path, tmp_path / "tokenizer", path=path)
    assert ids == expected_ids(published, texts)
    assert spelled_out.count(published.eos_token_id) == 1
    assert engine_of(tmp_path) == engine


def learned_bpe(pre_tokenizer, texts, **options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options))
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def like_llama(texts):
    """SentencePiece BPE with byte fallback."""
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    texts = [text.replace("\n", " ").replace("中", "") for text in texts]
    return LlamaTokenizer(**learned_bpe(pre_tokenizers.Metaspace(), texts, special_tokens=first), add_bos_token=True)


def like_qwen(texts):
    """Its own pattern for splitting. The merges know no borders, so any other split shows in the ids."""
    everything = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return Qwen2Tokenizer(**learned_bpe(everything, texts, initial_alphabet=everything.alphabet()))


@pytest.mark.parametrize("family", [like_llama, like_qwen])
def test_ids_of_other_tokenizer_families(tmp_path, family):
    texts = [*awkward(2000), *prose(50), "a <s> b </s>", "▁ ▁▁x<0x41>"]
    family(texts[:2050]).save_pretrained(tmp_path / "tokenizer")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    expected = [[*ids, loaded.eos_token_id] for ids in loaded(texts, split_special_tokens=True)["input_ids"]]
    assert tokenized(tmp_path, tmp_path / "tokenizer", path=write_jsonl(tmp_path / "a.jsonl", texts)) == expected
    assert (expected[0][0] == loaded.bos_token_id) == (family is like_llama)
    assert engine_of(tmp_path) == "gigatoken"


def test_large_ids_survive_and_bos_and_eos_appear_once(tmp_path):
    backend = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2} | {f"w{n}": n for n in range(3, 65536)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.enable_truncation(2)
    words = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    words.add_tokens(["extra"])  # Beyond `vocab_size`, and beyond 16 bits.
    words.save_pretrained(tmp_path / "words")
    path = write_jsonl(tmp_path / "a.jsonl", ["w65535 extra w7", "w9"])
    assert tokenized(tmp_path, tmp_path / "words", path=path) == [[1, 65535, 65536, 7, 2], [1, 9, 2]]


def test_a_piece_is_redone_when_the_engines_disagree(tmp_path, tokenizer, reference, monkeypatch, capsys):
    texts, sound = prose(20), engines.FastEngine._ids
    monkeypatch.setattr("training.data.tokenizing.tokenize.BATCH_BYTES", 1)
    monkeypatch.setattr(engines.FastEngine, "_ids", lambda self, text: [5] if text == texts[9] else sound(self, text))
    assert tokenized(tmp_path, tokenizer, path=write_jsonl(tmp_path / "a.jsonl", texts)) == expected_ids(
        reference, texts
    )
    assert engine_of(tmp_path) == "tokenizers"
    assert "differs" in capsys.readouterr().err


def test_many_files_shards_and_engine_restarts_change_no_token(tmp_path, tokenizer, reference, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_DOCUMENTS", 7)
    monkeypatch.setattr(engines, "RESTART_CHARACTERS", 10_000)
    texts = prose(300)
    for number, text in enumerate(texts):
        (tmp_path / f"{number:03}.txt").write_text(text, encoding="utf-8")
    assert tokenized(tmp_path, tokenizer, path="*.txt") == expected_ids(reference, texts)
    assert len(list((tmp_path / ".store").iterdir())) < 10


def test_a_failure_keeps_finished_pieces_and_leaves_no_half_one(tmp_path, tokenizer):
    write_jsonl(tmp_path / "1.jsonl", prose(5))
    write_jsonl(tmp_path / "2.jsonl", [*prose(5), {"other": "field"}])
    with pytest.raises(UserError, match=r"2\.jsonl:6"):
        tokenized(tmp_path, tokenizer, path="*.jsonl")
    [finished] = (tmp_path / ".store").iterdir()
    assert read_summary(str(finished))["shards"][0]["documents"] == 5


def test_files_follow_megatrons_layout(tmp_path, tokenizer, reference):
    spec = build(tmp_path, tokenizer, sources={"a": {"path": write_jsonl(tmp_path / "a.jsonl", ["the cat", "dog"])}})
    entry, (first, second) = Path(spec.sources["a"].entries[0]), expected_ids(reference, ["the cat", "dog"])
    index = struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, len(first), len(second), 0, 2 * len(first), 0, 1, 2)
    assert (entry / "0.idx").read_bytes() == b"MMIDIDX\0\0" + index
    assert np.fromfile(entry / "0.bin", "<u2").tolist() == first + second


def test_a_job_learns_the_pipeline_without_importing_transformers(tmp_path, tokenizer):
    shutil.copytree(tokenizer, tmp_path / "plain", ignore=shutil.ignore_patterns(PIPELINE_FILE))
    (tmp_path / "loaded").mkdir()
    load_tokenizer(tmp_path / "plain", tmp_path / "loaded")
    code = (
        "import sys, pathlib; from training.data.tokenizing.tokenize import PieceTokenizer;"
        "print(PieceTokenizer(*map(pathlib.Path, sys.argv[1:])).pipeline.model_dump_json());"
        "assert 'transformers' not in sys.modules"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "plain", tmp_path / "loaded"], cwd=Path(__file__).parents[2]
    )
    assert json.loads(output) == load_pipeline(tokenizer).model_dump()


def test_training_repeats_and_never_sees_held_out_documents(tmp_path):
    from xxhash import xxh3_64_intdigest

    def trained(name, texts, holdout):
        source = Source(path=write_jsonl(tmp_path / f"{name}.jsonl", texts))
        sources = [(source, data_files(source, tmp_path))]
        train_tokenizer(TokenizerTraining(vocab_size=400), sources, holdout, tmp_path / name)
        return (tmp_path / name / "tokenizer.json").read_bytes()

    texts = prose(100)
    kept = [text for text in texts if xxh3_64_intdigest(text.encode()) >= 2**63]
    assert trained("half", texts, 0.5) == trained("kept", kept, 0) != trained("all", texts, 0)
