"""`samerun diff A B`: what differs between two runs, and at which step they part."""

import json
import os
import shlex
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from analysis.paired import Difference, paired_differences, read_items
from analysis.results import Unreadable
from training.cli.common import print_table, read_experiment
from training.errors import UserError, listed
from training.results.diff import Parting, PublishedRun, differing_inputs, differing_origins, edited_files, find_parting
from training.settings.experiment import DEFAULT_FILE, RESULTS, load_experiment

_TITLES = {
    "settings": "Settings",
    "data": "Data, by the fingerprint of its content",
    "code": "Code, by its fingerprint",
    "environment": "Environment",
    "other settings": "Settings that do not decide the weights",
}
_WIDEST_VALUE = 48


def main(arguments: Namespace) -> None:
    a, b = (PublishedRun.read(_find(word, arguments)) for word in (arguments.a, arguments.b))
    inputs, parting = differing_inputs(a, b), find_parting(a, b)
    paired, over_seeds = _paired(a, b)
    if arguments.json:
        differences = {
            kind: [dict(zip(("key", "a", "b"), each, strict=True)) for each in inputs[kind]] for kind in inputs
        }
        whole: Any = {"differences": differences, "part_at_step": parting.step, "paired": list(map(_as_json, paired))}
        print(json.dumps(whole | {"paired_over_seeds": list(map(_as_json, over_seeds))}, indent=1))
        return
    for letter, run in {"A": a, "B": b}.items():
        print(f"{letter}: {run.folder}, {run.manifest['state']} at step {run.manifest['step']:,}")
    for kind, found in inputs.items():
        if found:
            print(f"\n{_TITLES[kind]}:")
            print_table([["", "A", "B"], *([f"  {key}", *_texts(one, other)] for key, one, other in found)])
        if found and kind == "code" and (files := edited_files(a, b)):
            print(f"  The files that differ: {', '.join(files)}")
    if origins := differing_origins(a, b):
        print(f"\nThey go on from runs that differ. See: samerun diff {shlex.join(map(os.path.relpath, origins))}")
    if same := [kind for kind in ("settings", "data", "code") if not inputs[kind]]:
        print(f"\nThe same in both: {', '.join(same)}.")
    _print_paired(paired, over_seeds)
    print(f"\n{_verdict(a, b, parting)}")
    if parting.step:
        print_table([["", "A", "B"], *([f"  {name}", one, other] for name, one, other in parting.figures)])
        mode = a.manifest.get("determinism", a.settings["train"]["determinism"])
        if len(same) == 3 and not origins and mode != "exact":
            print(f"train.determinism is {mode}. Only `exact` promises the same bits on another number of ranks.")


def _paired(a: PublishedRun, b: PublishedRun) -> tuple[list[Difference], list[Difference]]:
    """Of the two runs, and of all their seeds if each has several."""
    by_bytes = a.manifest["fingerprints"]["tokenizer"] != b.manifest["fingerprints"]["tokenizer"]

    def between(*sides: list[Path]) -> list[Difference]:
        try:
            ours, theirs = (list(map(read_items, folders)) for folders in sides)
        except Unreadable as error:
            raise UserError(f"{error}; `samerun report` writes it again") from None
        return paired_differences(ours, theirs, by_bytes=by_bytes)

    seeds = a.seeds(), b.seeds()
    has_seeds = min(map(len, seeds)) > 1 and seeds[0] != seeds[1]
    return between([a.folder], [b.folder]), between(*seeds) if has_seeds else []


def _as_json(difference: Difference) -> dict[str, Any]:
    return asdict(difference) | {"moved_most": [moved._asdict() for moved in difference.moved_most]}


def _print_paired(paired: list[Difference], over_seeds: list[Difference]) -> None:
    if not any(each.moved_most for each in paired):
        return
    _print_differences("B minus A at their last steps, item by item:", paired)
    print(
        "This covers the choice of documents, and not the seed." + " Sweep the seed to cover both." * (not over_seeds)
    )
    if over_seeds:
        _print_differences("The same over all seeds of the two settings, which covers both:", over_seeds)
    for each in (each for each in paired if each.moved_most):
        print(f"\nMoved most in {each.source}/{each.metric}:")
        print(*(f"  {moved.difference:+.4f}  {moved.text:.100}" for moved in each.moved_most), sep="\n")


def _print_differences(title: str, differences: list[Difference]) -> None:
    print(f"\n{title}")
    rows = [
        [f"  {each.source}/{each.metric}", f"{each.difference:+.4f}", each.interval, f"{each.items:,}"]
        for each in differences
    ]
    print_table([["", "difference", "95% interval", "items"], *rows])


def _find(word: str, arguments: Namespace) -> Path:
    """The folder of a run that is given as that folder, as RUN, as EXPERIMENT/RUN, or as an experiment of one run."""
    path = Path(word)
    if path.is_file() and path.suffix in (".yaml", ".yml"):
        path = load_experiment([path]).results
    if (path / "manifest.json").is_file():
        return path
    if "/" not in word and (arguments.configfile or DEFAULT_FILE.is_file()):
        own = read_experiment(arguments).results / "runs" / word
        if (own / "manifest.json").is_file():
            return own
    published = _runs_in(*RESULTS.glob("*"))
    found = (
        _runs_in(path)
        or [run for run in published if word in (run.parents[1].name, _short_name(run))]
        or [run for run in published if run.name == word and not arguments.configfile]
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise UserError(f"{word} fits several runs; name one of {listed(map(_short_name, found), 12, ' ')}")
    known = f"there are {listed(map(_short_name, published), 12, ' ')}" if published else "none has"
    raise UserError(f"no run {word} has results; {known}. For runs in progress, `samerun report` writes them")


def _runs_in(*experiments: Path) -> list[Path]:
    return sorted(manifest.parent for folder in experiments for manifest in folder.glob("runs/*/manifest.json"))


def _short_name(run: Path) -> str:
    return f"{run.parents[1].name}/{run.name}" if run.parents[2] == RESULTS else str(run)


def _texts(one: Any, other: Any) -> list[str]:
    """Long values, such as chat templates, are cut to the place where they begin to differ."""
    texts = [json.dumps(value, ensure_ascii=False).strip('"') for value in (one, other)]
    if max(map(len, texts)) <= _WIDEST_VALUE:
        return texts
    alike = next((at for at, pair in enumerate(zip(*texts, strict=False)) if len(set(pair)) > 1), min(map(len, texts)))
    start = max(0, alike - _WIDEST_VALUE // 3)
    end = start + _WIDEST_VALUE
    return ["..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts]


def _verdict(a: PublishedRun, b: PublishedRun, parting: Parting) -> str:
    if parting.step:
        before = f"agree up to step {parting.last_same:,} and " if parting.last_same else ""
        return f"They {before}part at step {parting.step:,}:"
    if parting.last_same is None:
        return "They have no step in common yet."
    verdict = f"They agree in every step that both have, up to step {parting.last_same:,}."
    ours, theirs = ((run.manifest["exported_step"], run.manifest["weights_digest"]) for run in (a, b))
    if ours[1] and ours[1] == theirs[1]:
        return f"{verdict} Their models have the same bits."
    if ours[1] and theirs[1] and ours[0] == theirs[0]:
        return f"{verdict} Yet their models differ, through the last update or the export."
    return verdict
