"""The README.md of an uploaded model, made from the run's manifest."""

import re
from pathlib import Path
from typing import Any

import yaml

# The other sections hold paths, accounts and host names, which are nobody else's business.
SETTINGS = ("seed", "peft", "train", "optimizer", "schedule")
PROVENANCE = ("fingerprints", "git", "packages", "hardware", "backends")

CARD = """\
---
{metadata}---

# {title}

{kind}, after {step:,} steps of training with samerun.

```python
{loading}
```

## Training

{training}

## Provenance

{provenance}
"""
LOADING = """\
from {library} import {loader}

model = {loader}.from_pretrained("{repo}", revision="{revision}")"""
LOADING_WITH_BASE = """\
from peft import PeftModel
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained("{repo}", revision="{revision}", subfolder="base")
model = PeftModel.from_pretrained(base, "{repo}", revision="{revision}")"""


def model_card(
    manifest: dict[str, Any], repo: str, step: int, *, final: bool, adapter: bool, own_base: bool = False
) -> str:
    config = manifest["config"]
    library = "peft" if adapter else "transformers"
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["samerun"]}
    model = dict(config.get("model") or {})
    base = model.pop("pretrained", None) or ""
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base) and not Path(base).exists():
        metadata["base_model"] = model["pretrained"] = base
    sources = [
        {key: source.get(key) for key in ("source", "role", "documents", "tokens", "share")}
        for source in (manifest.get("data") or {}).get("sources", [])
    ]
    training = {"parameters": manifest.get("parameters"), "model": model, "data": sources}
    training |= {key: config.get(key) for key in SETTINGS}
    provenance = {key: manifest.get(key) for key in ("weights_digest",) * final + PROVENANCE}
    return CARD.format(
        metadata=yaml.safe_dump(metadata),
        title=re.sub(r"[^A-Za-z0-9 ,.=-]", lambda match: f"&#{ord(match[0])};", manifest["run"]),
        kind=("The final " if final else "A checkpoint of the ") + ("adapter" if adapter else "model"),
        step=step,
        loading=(LOADING_WITH_BASE if own_base else LOADING).format(
            library=library,
            loader="AutoPeftModelForCausalLM" if adapter else "AutoModelForCausalLM",
            repo=repo,
            revision="main" if final else f"step-{step}",
        ),
        training=_code_block(training),
        provenance=_code_block(provenance),
    )


def _code_block(values: dict[str, Any]) -> str:
    """Fenced by more backticks than the text holds, so that it stays text."""
    known = {key: value for key, value in values.items() if value not in (None, {}, [])}
    text = yaml.safe_dump(known, sort_keys=False, allow_unicode=True)
    text = re.sub(r"(?<=\s)[/~]\S*/(?=[^/\s]+\.py\b)", "", text)  # of the user's own code, only the file's name
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
