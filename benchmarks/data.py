"""Speed and memory of the data layer. docs/performance.md has the method and the current figures.

python -m benchmarks.data corpus FOLDER... --out corpus.jsonl
python -m benchmarks.data tokenize corpus.jsonl --tokenizer openai-community/gpt2
python -m benchmarks.data chat corpus.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.data seek
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import resource
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from training.data.batches.batches import TrainingBatches
from training.data.batches.corpus import Corpus
from training.data.reading.files import DataFile
from training.data.reading.pieces import SUMMARY, cut
from training.data.tokenizing import layout
from training.settings.data import Data, Source
from training.settings.resolved import DataSpec, SourceTokens
from training.store.files import write_json

TEXT_SUFFIXES = {".py", ".pyi", ".txt", ".rst", ".md", ".h", ".hpp", ".pod", ".pm", ".html"}


def make_corpus(folders: list[Path], out: Path, megabytes: int) -> None:
    """Documents of about 4 kB from the text files in these folders. No line occurs twice."""
    seen: set[int] = set()
    size, document = 0, ""
    paths = (path for folder in folders for path in sorted(folder.rglob("*")) if path.suffix in TEXT_SUFFIXES)
    with out.open("w", encoding="utf-8") as file:
        for path in filter(Path.is_file, paths):
            for line in path.read_text("utf-8", errors="ignore").splitlines(keepends=True):
                if len(line) < 2000 and hash(line.strip()) not in seen:
                    seen.add(hash(line.strip()))
                    document += line
                if len(document) >= 4000:
                    file.write(json.dumps({"text": document}, ensure_ascii=False) + "\n")
                    size, document = size + len(document.encode()), ""
            if size >= megabytes * 1e6:
                break
    print(f"{size / 1e6:.0f} MB of text in {out}")


def texts(corpus: Path) -> Iterator[str]:
    with corpus.open(encoding="utf-8") as file:
        yield from (json.loads(line)["text"] for line in file)


def peak_megabytes() -> float:
    """Unlike `ru_maxrss`, this figure is not inherited from the parent process."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _and_usage(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    result = function(*arguments)
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    return result, cpu, max(peak_megabytes(), children.ru_maxrss * 1024 / 1e6)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float, float]:
    """The result, and wall seconds, CPU seconds and peak megabytes from the start of Python on."""
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result, cpu, memory = pool.submit(_and_usage, function, *arguments).result()
    return result, time.perf_counter() - start, cpu, memory


def load_stage(tokenizer: Path) -> None:
    from training.launch.stages.tokenize import load_tokenizer

    gc.set_threshold(100_000)  # as in a job
    (loaded := tokenizer.with_name("loaded")).mkdir(exist_ok=True)
    load_tokenizer(tokenizer, loaded)


def tokenize_stage(corpus: Path, tokenizer: Path, store: Path, messages: str | None = None) -> list[str]:
    from training.launch.stages import tokenize
    from training.store.hashes import stamp

    gc.set_threshold(100_000)  # as in a job
    source = Source(path=str(corpus), messages=messages)
    file = DataFile(path=str(corpus), size=corpus.stat().st_size, sha256="0" * 64)
    pieces = cut(source, [file], Data.model_fields["piece_bytes"].default)
    entries = [store / str(number) for number in range(len(pieces))]
    jobs, stamps = list(zip(pieces, entries, strict=True)), {str(corpus): stamp(corpus)}
    tokenize.run(source, tokenizer, tokenizer.with_name("loaded"), jobs, stamps, {}, {})
    return list(map(str, entries))


def reference(corpus: Path, tokenizer: Any, entries: list[str], every: int) -> tuple[float, float, float]:
    """Megabytes, wall and CPU seconds of `encode_batch` alone on every n-th document, whose ids must be ours."""
    ours, size, wall, cpu = Corpus(SourceTokens(entries=entries)), 0, 0.0, 0.0
    tokenizer.backend_tokenizer.encode_special_tokens = True
    documents = islice(enumerate(texts(corpus)), 0, None, every)
    while batch := dict(islice(documents, 1000)):
        wall, cpu = wall - time.perf_counter(), cpu - time.process_time()
        encodings = tokenizer.backend_tokenizer.encode_batch(list(batch.values()))
        wall, cpu = wall + time.perf_counter(), cpu + time.process_time()
        size += sum(len(text.encode()) for text in batch.values())
        for index, encoding in zip(batch, encodings, strict=True):
            shard, start, stop = ours.document(index)
            if shard.file.tokens.read(start, stop - 1).tolist() != encoding.ids:
                raise SystemExit(f"document {index} has other ids than the reference gives")
    return size / 1e6, wall, cpu


def write_tenfold(corpus: Path, out: Path) -> None:
    """Each copy has its letters rotated, so it brings new words, which no cache has seen."""
    letters = string.ascii_lowercase.encode()
    with out.open("w", encoding="utf-8") as file:
        for shift in range(10):
            rotation = bytes.maketrans(letters, letters[shift:] + letters[:shift])
            for text in texts(corpus):
                file.write(json.dumps({"text": text.encode().translate(rotation).decode()}) + "\n")


def tokenize(corpus: Path, name: str, every: int, tenfold: bool, scratch: Path) -> None:
    from transformers import AutoTokenizer

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Both sides get the same one core.
    tokenizer, folder = AutoTokenizer.from_pretrained(name), scratch / "tokenizer"
    tokenizer.save_pretrained(folder)
    size = sum(len(text.encode()) for text in texts(corpus)) / 1e6
    print(f"loading the tokenizer, once for all jobs: {in_new_process(load_stage, folder)[2]:.1f} CPU-s")
    entries, wall, cpu, memory = in_new_process(tokenize_stage, corpus, folder, scratch / "once")
    print(f"stage         {size:5.0f} MB  {size / wall:6.2f} MB/s  {size / cpu:6.2f} MB/CPU-s  peak {memory:.0f} MB")
    part, its_wall, its_cpu = reference(corpus, tokenizer, entries, every)
    print(f"encode_batch  {part:5.0f} MB  {part / its_wall:6.2f} MB/s  {part / its_cpu:6.2f} MB/CPU-s  same ids")
    print(f"ratio         {size / wall * its_wall / part:.1f} by wall time, {size / cpu * its_cpu / part:.1f} by CPU")
    if tenfold:
        write_tenfold(corpus, scratch / "tenfold.jsonl")
        *_, more_memory = in_new_process(tokenize_stage, scratch / "tenfold.jsonl", folder, scratch / "tenfold")
        print(f"ten times the input: peak {more_memory:.0f} MB, {more_memory / memory:.2f} times as much")


def chat(corpus: Path, name: str, every: int, scratch: Path) -> None:
    """Each document of the corpus, cut into a conversation of four turns."""
    from transformers import AutoTokenizer

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    tokenizer, folder, file = AutoTokenizer.from_pretrained(name), scratch / "tokenizer", scratch / "chat.jsonl"
    tokenizer.save_pretrained(folder)
    load_stage(folder)
    sample: dict[int, Any] = {}
    count = 0
    spelled = re.compile("|".join(map(re.escape, tokenizer.get_added_vocab())))  # which is text here, and not there
    with file.open("w", encoding="utf-8") as lines:
        for count, text in enumerate((text for text in texts(corpus) if not spelled.search(text)), 1):
            parts = zip(("user", "assistant") * 2, pairwise((0, 300, 2000, 2300, None)), strict=True)
            messages = [{"role": role, "content": f"{text[start:stop].strip()}."} for role, (start, stop) in parts]
            lines.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
            sample |= {count - 1: messages} if count % every == 0 else {}
    entries, _, cpu, memory = in_new_process(tokenize_stage, file, folder, scratch / "store", "messages")
    started = time.process_time()
    expected = tokenizer.apply_chat_template(list(sample.values()))["input_ids"]
    its_cpu, ours = time.process_time() - started, Corpus(SourceTokens(entries=entries))
    for index, ids in zip(sample, expected, strict=True):
        shard, start, stop = ours.document(index)
        if shard.file.tokens.read(start, stop - 1).tolist() != ids[: stop - start - 1]:
            raise SystemExit(f"conversation {index} has other ids than the reference gives")
    print(f"stage                {count / cpu:6.0f} conversations per CPU-second, peak {memory:.0f} MB")
    print(f"apply_chat_template  {len(sample) / its_cpu:6.0f} conversations per CPU-second, same ids")
    print(f"ratio                {count / cpu * its_cpu / len(sample):.1f}")


def write_sparse_megatron(prefix: Path, documents: int, length: int) -> None:
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(layout.INDEX_HEADER.pack(layout.INDEX_MAGIC, 1, 8, documents, documents + 1))
        np.full(documents, length, "<i4").tofile(index)
        (np.arange(documents, dtype="<i8") * length * 2).tofile(index)
        np.arange(documents + 1, dtype="<i8").tofile(index)
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(documents * length * 2)


def write_sparse_entries(store: Path, count: int, documents: int, length: int) -> list[str]:
    """Store entries that are hard links to the same files."""
    store.mkdir()
    write_sparse_megatron(store / "0", documents, length)
    table = np.zeros(documents, layout.DOCUMENT)
    table["hash"] = np.arange(documents, dtype=np.uint64) * (2**64 // documents)
    table["index"] = np.random.default_rng(0).permutation(documents)
    table["tokens"], table["tokens_before"] = length, np.arange(documents) * length
    table["start"] = table["index"] * np.int64(length)
    table.tofile(store / "0.documents")
    write_json(store / SUMMARY, {"shards": [{"documents": documents, "tokens": documents * length}]})
    files, entries = list(store.iterdir()), [store / f"piece{number}" for number in range(count)]
    for entry in entries:
        entry.mkdir()
        for file in files:
            (entry / file.name).hardlink_to(file)
    return list(map(str, entries))


def late_batch(tokens: SourceTokens, options: dict[str, Any]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    settings = Data(sequence_length=2048, sources={"web": Source(path="web")}, **options)
    spec = DataSpec(settings=settings, sources={"web": tokens}, tokenizer="", seed=1, global_batch_size=256)
    size = spec.global_batch_size
    TrainingBatches(spec).micro_batch(range(699_999 * size, 700_000 * size), 0, size)
    return time.perf_counter() - wall, time.process_time() - cpu


def seek(scratch: Path) -> None:
    """400 billion tokens in sparse files: the time from nothing open to all 256 rows of step 700,000."""
    write_sparse_megatron(scratch / "web", 20_000_000, 20_000)
    corpora = {
        "one Megatron file": SourceTokens(megatron=[str(scratch / "web")]),
        "6,250 pieces": SourceTokens(entries=write_sparse_entries(scratch / "store", 6250, 64_000, 1000)),
    }
    for name, tokens in corpora.items():
        for options in ({}, {"holdout": 0.005, "isolate_documents": True}):
            (wall, cpu), _, _, memory = in_new_process(late_batch, tokens, options)
            print(f"{name:18} {wall:.2f} s  {cpu:.2f} CPU-s  peak {memory:.0f} MB  {options or ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("corpus")
    command.add_argument("folders", type=Path, nargs="+")
    command.add_argument("--out", type=Path, required=True)
    command.add_argument("--megabytes", type=int, default=200)
    command = commands.add_parser("tokenize")
    command.add_argument("corpus", type=Path)
    command.add_argument("--tokenizer", default="openai-community/gpt2")
    command.add_argument("--every", type=int, default=1, help="give the slow reference only every n-th document")
    command.add_argument("--tenfold", action="store_true", help="also measure memory at ten times the input")
    command = commands.add_parser("chat")
    command.add_argument("corpus", type=Path)
    command.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.add_argument("--every", type=int, default=20)
    commands.add_parser("seek")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.command == "corpus":
            make_corpus(options.folders, options.out, options.megabytes)
        elif options.command == "tokenize":
            tokenize(options.corpus, options.tokenizer, options.every, options.tenfold, Path(scratch))
        elif options.command == "chat":
            chat(options.corpus, options.tokenizer, options.every, Path(scratch))
        else:
            seek(Path(scratch))


if __name__ == "__main__":
    main()
