"""What transformers makes of a tokenizer folder, in a form that loads without transformers.

The folder's `tokenizer.json` alone will not do: the tokenizer's class may replace parts of it, and adds BOS and EOS.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from training.errors import UserError

PIPELINE_FILE = "samerun_tokenizer.json"


class Pipeline(BaseModel, frozen=True):
    backend: str  # The JSON of a `tokenizers.Tokenizer` that adds, pads and cuts nothing.
    bos: int | None  # Set if documents start with it.
    eos: int

    @classmethod
    def of(cls, backend: Any, bos: int | None, eos: int) -> "Pipeline":
        parts = json.loads(backend.to_str()) | {"post_processor": None, "padding": None, "truncation": None}
        if parts["model"].get("dropout"):
            parts["model"]["dropout"] = None
        return cls(backend=json.dumps(parts), bos=bos, eos=eos)

    def save(self, folder: Path) -> None:
        (folder / PIPELINE_FILE).write_text(self.model_dump_json(), encoding="utf-8")


def load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True)
    except (OSError, ValueError) as error:
        raise UserError(f"tokenizer: transformers cannot load one from {folder}: {error}") from None


def load_pipeline(folder: Path) -> Pipeline:
    if (folder / PIPELINE_FILE).exists():
        return Pipeline.model_validate_json((folder / PIPELINE_FILE).read_bytes())
    tokenizer = load_with_transformers(folder)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"tokenizer: {type(tokenizer).__name__} is not backed by the `tokenizers` library")
    if tokenizer.eos_token_id is None:
        raise UserError(f"tokenizer: the one in {folder} has no `eos_token` to end documents with")
    plain = tokenizer.encode("a", add_special_tokens=False)
    if not plain:
        raise UserError(f"tokenizer: {folder} holds no vocabulary; name a tokenizer in `tokenizer.pretrained`")
    first = tokenizer.encode("a")[0]
    return Pipeline.of(tokenizer.backend_tokenizer, None if first == plain[0] else first, tokenizer.eos_token_id)
