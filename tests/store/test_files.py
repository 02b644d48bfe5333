"""Source hashes, fencing, and the store's format."""

import pytest

from training.errors import UserError
from training.store.attempts import Job
from training.store.commit import commit_state
from training.store.files import committing
from training.store.fingerprint import source_digest
from training.store.states import Record, State
from training.store.store import Store


def test_a_source_hash_sees_code_alone():
    def digest(text):
        return source_digest(text.encode(), "a.py")

    plain = digest("def f(x):\n    return x + 1\n")
    assert plain == "88b35f10b65cd7b59822"  # on every Python version
    assert digest('"""Doc."""\r\ndef f( x ):  # why\r\n\t"doc"\r\n\treturn (x +\r\n 1)') == plain
    assert len({plain, digest("def f(x):\n    return x + 1.0\n"), digest("def f(x):\n    return x - 1\n")}) == 3


def test_an_orphan_cannot_commit_once_a_new_attempt_has_begun(tmp_path):
    job, state = Job(tmp_path / "job"), State(tmp_path / "steps" / "000000001-a")
    record = Record(step=1, attempt="", committed=0, seconds=0, device_seconds=0, tokens_seen=0, positions={})
    orphan = job.begin_attempt("1", 1, 0)
    (orphan.staging / "draft").mkdir()
    successor = job.begin_attempt("1", 1, 0)
    with pytest.raises(OSError, match="Not a directory"):
        commit_state(orphan, orphan.staging / "draft", state, record)
    assert not state.exists
    (successor.staging / "draft").mkdir()
    commit_state(successor, successor.staging / "draft", state, record)
    assert state.record == record


def test_a_failed_entry_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), committing(tmp_path / "entry") as draft:
        (draft / "half").touch()
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_a_store_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "format.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        Store(tmp_path)
