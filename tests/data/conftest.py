import pytest

from tests.data.support import data_files, prose, write_jsonl
from training.data.tokenizing.train import train_tokenizer
from training.settings.data import Source, TokenizerTraining


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """The folder of a small trained tokenizer."""
    root = tmp_path_factory.mktemp("tokenizer")
    source = Source(path=write_jsonl(root / "text.jsonl", prose(200)))
    train_tokenizer(TokenizerTraining(vocab_size=320), [(source, data_files(source, root))], 0, root / "out")
    return root / "out"


@pytest.fixture(scope="session")
def reference(tokenizer):
    """The same tokenizer, as transformers loads it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer)
