"""The templates of `samerun init`, and the schema from which an editor completes them."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.support.lab import REPOSITORY
from tests.test_docs import EXAMPLES
from training import cli
from training.cli.schema import editor_schema
from training.settings.document import parse_value
from training.settings.experiment import load_experiment


def complaints(schema, text):
    as_json = json.loads(json.dumps(parse_value(text)))
    return [error.json_path for error in Draft202012Validator(schema).iter_errors(as_json)]


@pytest.mark.parametrize("template", ["pretrain", "fine-tune", "sweep"])
def test_a_template_names_only_files_that_it_brings(tmp_path, template):
    cli.main(["init", str(tmp_path), "--template", template])
    with contextlib.chdir(tmp_path):
        text = Path("config.yaml").read_text()
        assert all(Path(name).exists() for name in re.findall(r"[\w./-]*\w\.(?:md|jsonl?|yaml)\b", text))
        schema = json.loads(Path(re.match(r"# yaml-language-server: \$schema=(.+)", text)[1]).read_text())
        assert complaints(schema, text) == []
        runs = load_experiment().runs
    assert len(runs) == (6 if template == "sweep" else 1)
    assert all(name in runs for name in re.findall(r"results/sweep/runs/(\S+)", text))
    if template == "pretrain":
        assert runs == load_experiment([REPOSITORY / "config.yaml"]).runs


def test_the_schema_takes_all_examples_and_marks_mistakes():
    schema = editor_schema()
    examples = EXAMPLES | {path.name: path.read_text() for path in REPOSITORY.glob("experiments/*.yaml")}
    assert {name: found for name, text in examples.items() if (found := complaints(schema, text))} == {}
    assert complaints(schema, "{train: {steps: {$formula: 2 * seed}}, data: {sources: {docs: null}}, runs: null}") == []
    assert complaints(schema, "train: {stepz: 3}") == ["$.train"]
    assert complaints(schema, "runs: {a: {train: {steps: many}}}") == ["$.runs"]
    assert "optimizer.lr" in schema["properties"]["sweep"]["anyOf"][0]["properties"]
