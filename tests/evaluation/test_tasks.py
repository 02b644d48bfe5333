"""Scores against lm-eval's own entry points, and samples against transformers' `generate`."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch
import yaml
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from tests.model.own_code import Net
from tests.results.test_notebooks import TWO_RUNS
from training.errors import UserError
from training.evaluation.scores.tasks import check_tasks, generate_samples, score_tasks
from training.settings.services import Generation, Tasks

WORDS = ["red", "green", "blue", "stone", "river", "cloud", "seven", "often"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([" ".join(WORDS)] * 3, vocab_size=280, special_tokens=["<s>", "</s>"], show_progress=False)
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, bos_token="<s>", eos_token="</s>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        **sizes, vocab_size=len(tokenizer), initializer_range=0.3, attention_dropout=0.5, eos_token_id=1
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def model(saved):
    return AutoModelForCausalLM.from_pretrained(saved).eval()


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    pytest.importorskip("lm_eval")
    folder, choose = tmp_path_factory.mktemp("tasks"), random.Random(0)
    rows = [
        {"question": " ".join(choose.sample(WORDS, 3)), "choices": choose.sample(WORDS, 3), "label": n % 3}
        for n in range(30)
    ]
    (folder / "words.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cache = str(tmp_path_factory.mktemp("cache"))  # within the folder, it would count as an edit of the tasks
    common = {"dataset_path": "json", "test_split": "test", "fewshot_split": "test", "doc_to_text": "{{question}}"}
    common["dataset_kwargs"] = {"data_files": {"test": str(folder / "words.jsonl")}, "cache_dir": cache}
    kinds = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "{{choices}}", "doc_to_target": "label"},
        "guess": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"},
    }
    for name, kind in kinds.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | kind))
    return Tasks(names=list(kinds), include_path=str(folder), num_fewshot=1, limit=20)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # The harness runs pip for its record of the environment, which takes seconds and is no part of a score.
    monkeypatch.setattr("torch.utils.collect_env.get_pretty_env_info", str)


def python_entry_point(saved, tasks, folder):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks.include_path, include_defaults=False)
    options = {"device": "cpu", "num_fewshot": 1, "limit": 20, "bootstrap_iters": 1000}
    return simple_evaluate("hf", f"pretrained={saved}", tasks=["pick", "guess"], task_manager=manager, **options)


def command_line(saved, tasks, folder):
    command = [sys.executable, "-m", "lm_eval", "--model_args", f"pretrained={saved}", "--device", "cpu"]
    command += ["--tasks", "pick,guess", "--include_path", tasks.include_path, "--num_fewshot", "1", "--limit", "20"]
    subprocess.run([*command, "--output_path", folder], check=True, cwd=folder)
    return json.loads(next(folder.rglob("results_*.json")).read_text())


@pytest.mark.slow
@pytest.mark.parametrize("reference", [python_entry_point, pytest.param(command_line, marks=pytest.mark.slow)])
def test_scores_are_those_of_lm_eval_itself(saved, model, tasks, reference, tmp_path, monkeypatch):
    expected = reference(saved, tasks, tmp_path)["results"]
    monkeypatch.setenv("LOCAL_RANK", "1")
    scores = {
        (row["source"], row["metric"]): row["value"]
        for row in score_tasks(model, AutoTokenizer.from_pretrained(saved), tasks, batch_size=4)[0]
    }

    measured = {("pick", "acc"), ("pick", "acc_norm"), ("guess", "acc"), ("guess", "perplexity")}
    assert set(scores) == measured | {(task, f"{metric}_stderr") for task, metric in measured}
    accuracy = scores["pick", "acc"]
    assert scores["pick", "acc_stderr"] == pytest.approx((accuracy * (1 - accuracy) / 19) ** 0.5)
    if reference is command_line:  # which draws a hundred times as often
        assert scores.pop(("guess", "perplexity_stderr")) == pytest.approx(
            expected["guess"]["perplexity_stderr,none"], rel=0.2
        )
    assert scores == pytest.approx(
        {(task, metric): expected[task][f"{metric},none"] for task, metric in scores}, rel=1e-5
    )
    assert os.environ["LOCAL_RANK"] == "1"


def test_an_adapter_is_scored_like_the_merged_model(saved, model, tasks):
    peft = pytest.importorskip("peft")
    tasks = tasks.model_copy(update={"names": ["guess"]})

    def perplexity(model):
        return next(
            row["value"]
            for row in score_tasks(model, AutoTokenizer.from_pretrained(saved), tasks, 4)[0]
            if row["metric"] == "perplexity"
        )

    base = perplexity(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    score = perplexity(adapted)
    assert score != pytest.approx(base, rel=1e-3)
    assert score == pytest.approx(perplexity(adapted.merge_and_unload()), rel=1e-3)


@pytest.mark.slow
def test_an_unknown_task_gets_a_suggestion():
    pytest.importorskip("lm_eval")
    check_tasks(Tasks.model_validate(["hellaswag"]))
    with pytest.raises(UserError, match=r"no task `helaswag`. Did you mean `hellaswag`"):
        check_tasks(Tasks.model_validate(["helaswag"]))


def test_a_missing_folder_or_harness_is_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="include_path: there is no folder"):
        check_tasks(Tasks(names=["a"], include_path=str(tmp_path / "absent")))
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(UserError, match=r"pip install lm-eval"):
        check_tasks(Tasks(names=["a"], include_path=str(tmp_path)))


def test_samples_are_transformers_greedy_continuations(saved, model):
    prompts = ["red river", "often"]
    samples = generate_samples(
        model, AutoTokenizer.from_pretrained(saved), Generation(prompts=prompts, max_new_tokens=12)
    )
    tokenizer = AutoTokenizer.from_pretrained(saved)
    for prompt, sample in zip(prompts, samples, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.eval().generate(**inputs, do_sample=False, max_new_tokens=12)[0, inputs.input_ids.shape[1] :]
        assert sample == {"prompt": prompt, "text": tokenizer.decode(ids).removesuffix("</s>")}
        assert sample["text"]


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
DECODER = SMALL | {"intermediate_size": 16, "num_key_value_heads": 2}


def small(architecture, **settings):
    return lambda: AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, vocab_size=300, **settings))


def adapted(method, **settings):
    def build():
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(
            small("llama", **DECODER)(), getattr(peft, method)(task_type="CAUSAL_LM", **settings)
        )
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            torch.nn.init.normal_(weight)
        return model

    return build


CACHED, WHOLE = [3] + [1] * 9, list(range(3, 13))
WRITERS = {
    "llama": (small("llama", **DECODER), CACHED),
    "sliding window": (small("mistral", **DECODER, sliding_window=4), CACHED),
    "short context": (small("gpt2", **SMALL, n_positions=8), [3, 1, 1, 1, 1, 1, 8, 8, 8, 8]),
    "lora": (adapted("LoraConfig"), CACHED),
    "llama-adapter": (adapted("AdaptionPromptConfig", adapter_len=2, adapter_layers=2), CACHED),
    "recurrent": (small("mamba", **SMALL), None),  # cached only by newer versions of transformers
    "own": (lambda: Net(300), WHOLE),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_the_cache_reads_each_token_once_and_changes_no_sample(saved, kind):
    torch.manual_seed(1)
    build, expected_lengths = WRITERS[kind]
    model, tokenizer = build().eval(), AutoTokenizer.from_pretrained(saved)
    ids = tokenizer.encode("red")
    assert len(ids) == 3
    for _ in range(10):
        output = model(torch.tensor([ids[-8:] if kind == "short context" else ids]))
        ids.append(int(getattr(output, "logits", output)[0, -1, : len(tokenizer)].argmax()))

    lengths = []
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    [sample] = generate_samples(
        model, AutoTokenizer.from_pretrained(saved), Generation(prompts=["red"], max_new_tokens=10), 16
    )
    assert sample["text"] == tokenizer.decode(ids[3:])
    assert expected_lengths is None or lengths == expected_lengths


def test_a_failing_task_leaves_the_loss_and_is_made_up_for(copied_lab, tasks, monkeypatch):
    lab = copied_lab("notebook lab", TWO_RUNS, lambda lab: lab.run_to_results())
    losses = lab.table("evaluations.csv", "1")
    lab.set({"runs": {"1": {}}, "evaluation.tasks": tasks.model_dump() | {"names": ["pick"], "num_fewshot": 0}})
    lab.set({"evaluation.generation": {"prompts": ["the cat"], "max_new_tokens": 2}})

    def no_network(*arguments, **options):
        raise ConnectionError("no route to the data set")

    with monkeypatch.context() as outage:
        outage.setattr("lm_eval.simple_evaluate", no_network)
        lab.run_to_results()
    assert lab.table("evaluations.csv", "1") == losses
    assert (lab.results / "runs/1/samples.json").exists()
    assert "task scores of steps 8 are missing (ConnectionError: no route" in lab.manifest("1")["warnings"][-1]
    assert "evaluate" in {action.stage for action in lab.stale()}

    monkeypatch.setattr("training.evaluation.scores.checkpoint.evaluate_loss", no_network)
    lab.run_to_results()
    rows = lab.table("evaluations.csv", "1")
    assert rows[: len(losses)] == losses
    assert {row["metric"] for row in rows[len(losses) :]} == {"acc", "acc_stderr", "acc_norm", "acc_norm_stderr"}
    assert not [warning for warning in lab.manifest("1")["warnings"] if "missing" in warning]
    assert "evaluate" not in {action.stage for action in lab.stale()}
