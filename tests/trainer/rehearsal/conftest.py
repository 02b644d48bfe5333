from tests.engine.conftest import tokenizer  # noqa: F401
