"""The manual's settings and the small example experiments, each up to its first step in a real training job.

The files and Hub models that they name are stand-ins. Where one has several runs, all are checked and one is trained.
An example of the latest release is trained only if it has a setting or a choice that no other one has.
"""

import contextlib
import json
import math
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml

from experiments.preference_pairs import write_pairs
from experiments.stand_ins import write_stand_ins
from tests.support.faults import stepping
from tests.support.lab import REPOSITORY, sentences
from tests.support.manual import MARKER, PAGES, blocks_of
from tests.test_docs import RELEASED, TODAYS
from training.launch import jobs
from training.plan.actions import PREPARATION
from training.plan.without_snakemake import run_without_snakemake
from training.settings.document import Document

pytestmark = pytest.mark.slow

# The tests of the cluster, the services and the store cover released examples that have only these sections.
NOT_ABOUT_TRAINING = {"resources", "store", "tracking", "upload", "evaluation", "checkpoint"}
SHIPPED = ("batch-ramp", "distill", "dpo", "ema", "isoflop", "long-context", "muon", "own-code", "z-loss")
CHOICES = {"architecture", "batching", "determinism", "document", "format", "load", "method", "quantization"}


def features(value, key=None):
    """The keys in an example, whatever it calls its sources and runs, and the values of those that choose a method."""
    if not isinstance(value, dict):
        return {(key, value)} if key in CHOICES or value is None else {key}
    is_named = key in ("sources", "runs", "mixture", "probes", "size", "batch_ramp")
    inner = (features(each, "NAME" if is_named else name.rpartition(".")[2]) for name, each in value.items())
    return {key}.union(*inner)


def cases():
    """The tutorial's are trained on the cluster."""
    found = {name: text for name, text in TODAYS.items() if not (MARKER.search(text) or name.startswith("tutorial"))}
    found |= {name: (REPOSITORY / f"experiments/{name}.yaml").read_text() for name in SHIPPED}
    trained = set().union(*(features(yaml.safe_load(text)) for text in found.values()))
    for name, text in RELEASED.items():
        settings = yaml.safe_load(text)
        if not (set(settings) <= NOT_ABOUT_TRAINING or features(settings) <= trained):
            found[name] = text
            trained |= features(settings)
    return found


CASES = cases()
# The same kind of run, on a machine with two cores and no network.
SMALLER = {
    "nodes: 8, min_nodes: 2, devices_per_node: 8, regrow_minutes: 30": "",
    "global_batch_size: 512": "global_batch_size: 8",
    "devices_per_node: 2": "device: cpu",
    "sequence_length: 2048": "sequence_length: 128",
    "holdout: 0.005": "holdout: 0.1",
    "extends: config.yaml": "extends: default.yaml",
    "extends: ladder.yaml": "extends: experiments/ladder.yaml",
    "sequence_length: 8192": "sequence_length: 512",
    "dataset: org/news, revision: main, ": "",
    "dataset: org/news": "path: news",
    "/scratch/my-lab/store": "scratch/store",
}
MODELS = (
    *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "results/demo/runs/main/model",
)
JSON_LINES = (
    *("web/1.jsonl", "web/2.jsonl.zst", "wiki/1.jsonl", "2023/1.jsonl.gz", "2024/1.jsonl.gz"),
    *("a.jsonl", "b.jsonl", "wiki.jsonl", "exam.jsonl", "qa.jsonl", "chat.jsonl", "pairs.jsonl", "seed_tasks.jsonl"),
    "sums.jsonl",
)


def record(number, text):
    question, answer = f"{number}: {text[:20]}", text[20:]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"text": f"{number}: {text}", "messages": messages, "question": question, "good": answer, "bad": "no"} | {
        "answers": [{"text": answer}],
        "answer": str(number),
        "instruction": question,
        "instances": [{"input": "", "output": answer}],
    }


def write_named_files(lab):
    def made(name):
        (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return lab.folder / name

    write_stand_ins(lab.folder)
    write_pairs(lab.folder / "stand-ins/pairs.jsonl")
    made("models/llama/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    for name in MODELS:
        shutil.copytree(lab.folder / "models/llama", made(name))
    records = [record(*each) for each in enumerate(sentences(1500, seed=3))]
    for name in JSON_LINES:
        with pa.output_stream(made(name)) as file:
            file.write("".join(json.dumps(each) + "\n" for each in records).encode())
    for name in ("input.txt", "plays.txt", "book.txt"):
        made(name).write_text("\n\n".join(each["text"] for each in records))
    made("exam.txt").write_text("\n\n".join(f"Question {number}: what is {number} squared?" for number in range(99)))
    for number in range(100):
        made(f"notes/{number}.md").write_text("\n".join(each["text"] for each in records[number::100]))
    for suffix in (".bin", ".idx"):
        shutil.copy(lab.folder / f"data/megatron/wiki_text_document{suffix}", lab.folder)
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), made("data/train-0.parquet"))
    for part, split in enumerate(("train", "validation", "hard")):
        table = pa.Table.from_pylist(records[part::3])
        pyarrow.parquet.write_table(table, made(f"news/data/{split}-00000-of-00001.parquet"))
    ids = np.random.default_rng(0).integers(256, size=(200, 100), dtype="<u2")
    ids.tofile(made("train.bin"))
    header = np.array([20240520, 1, ids.size, *[0] * 253], "<i4")  # llm.c's
    made("fineweb_0.bin").write_bytes(header.tobytes() + ids.tobytes())
    pyarrow.parquet.write_table(pa.table({"input_ids": ids.tolist()}), made("ids.parquet"))
    shutil.copytree(REPOSITORY / "experiments/own_code", lab.folder / "my")
    made("my/opt.py").write_text("import torch\n\n\nclass Opt(torch.optim.SGD):\n    pass\n")
    questions = [{"question": f"Capital {number}?", "choices": ["Rome", "Oslo"], "label": 0} for number in range(5)]
    made("tasks/capitals.jsonl").write_text("".join(json.dumps(each) + "\n" for each in questions))
    for block in (block for page in PAGES for block in blocks_of(page)):
        if block.file and block.language in ("python", "text"):
            block.save(lab.folder)


@pytest.mark.parametrize("name", CASES)
def test_example_trains(copied_lab, name):
    lab, text = copied_lab("manual lab", {}, write_named_files), CASES[name]
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    default = Document(yaml.safe_load((REPOSITORY / "config.yaml").read_text()))
    default.assign("resources.devices_per_node", 2 if "context_parallel" in text else 1, "")
    (lab.folder / "default.yaml").write_text(yaml.safe_dump(default.values))
    is_whole = "extends:" in text or "name: plays" in text or text.startswith("# config.yaml")
    (lab.folder / "config.yaml").write_text(text if is_whole else f"extends: default.yaml\n{text}")

    with contextlib.chdir(lab.folder):
        planner = lab.planner()
        *_, spec = (spec for spec in run_without_snakemake(planner, PREPARATION).specs if not spec.settings.origin)
        jobs.submit(spec, planner.folder / "runs" / f"{spec.name}.json", "local", again=False)
    assert math.isfinite(stepping(spec.job).note("progress")["loss"])
    jobs.stop([spec.job])
