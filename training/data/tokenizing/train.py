"""The train_tokenizer stage: a byte-level BPE, the same on every call."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from training.data.reading.documents import read_documents
from training.data.reading.files import DataFile
from training.data.reading.pieces import whole
from training.data.tokenizing.layout import holdout_limit
from training.data.tokenizing.pipeline import Pipeline
from training.errors import UserError
from training.settings.data import Source, TokenizerTraining
from training.store.files import write_json

EOS = "<|endoftext|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def train_tokenizer(
    settings: TokenizerTraining, sources: list[tuple[Source, list[DataFile]]], holdout: float, folder: Path
) -> None:
    if any(source.format in ("megatron", "tokens") for source, _ in sources):
        raise UserError("tokenizer.train: a source is tokenized already; name its tokenizer in `pretrained`")
    texts = list(_sample(sources, holdout, settings.sample_bytes))
    if not texts:
        raise UserError("tokenizer.train: the training sources hold no document, or `data.holdout` takes them all")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=[EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS})
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    Pipeline.of(tokenizer, bos=None, eos=tokenizer.get_vocab()[EOS]).save(folder)


def _sample(sources: list[tuple[Source, list[DataFile]]], holdout: float, sample_bytes: int) -> Iterator[str]:
    """All training documents; of a large corpus, the start of each file in proportion to its size."""
    total = sum(file.size for _, files in sources for file in files)
    for source, files in sources:
        for file in files:
            left = sample_bytes * file.size / total if total > sample_bytes else math.inf
            for document in read_documents(whole(source, file), source, Counter()):
                if document.hash >= holdout_limit(holdout):
                    yield document.plain_text()
                    left -= document.size
                if left <= 0:
                    break
