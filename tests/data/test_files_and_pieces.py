import hashlib

import pytest

from training.data.reading.files import DataFile, source_files
from training.data.reading.pieces import Piece, cut
from training.errors import UserError
from training.settings.data import Source


def described(name, size, content=""):
    return DataFile(path=name, size=size, sha256=hashlib.sha256((content or name).encode()).hexdigest())


def identities(files, piece_bytes=10**6):
    return [str(piece.identity()) for piece in cut(Source(path="."), files, piece_bytes)]


def test_folders_globs_and_lists(tmp_path, capsys):
    root = tmp_path / "odd [name]"
    for name in ["d/b.TXT", "d/a.jsonl.gz", "d/sub/c.txt", "d/README.md", "d/.hidden.txt", "d/logo.png", "e[1].txt"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()

    def found(path):
        return [file.relative_to(root).as_posix() for file in source_files("web", Source(path=path), root)]

    assert found("d") == ["d/a.jsonl.gz", "d/b.TXT", "d/sub/c.txt"]
    assert "logo.png" in capsys.readouterr().err
    assert found(["e[1].txt", "**/*.txt"]) == ["e[1].txt", "d/sub/c.txt"]
    for path, message in [("d/*.csv", "no data file"), ("gone.txt", "no data file"), ("d/logo.png", "cannot tell")]:
        with pytest.raises(UserError, match=f"data.sources.web.path: {message}"):
            found(path)


def test_only_seekable_files_are_split_and_evenly():
    pieces = cut(Source(path="."), [described(name, 1001) for name in ("a.jsonl", "b.jsonl.gz", "c.txt")], 500)
    assert [piece.size for piece in pieces] == [333, 334, 334, 1001, 1001]
    assert Piece.model_validate_json(pieces[1].model_dump_json()) == pieces[1]


def test_identity_is_content_and_format_but_not_path():
    moved, same, other = (identities([described(name, 5, "x")]) for name in ("p/a.txt", "q/b.txt", "q/b.csv"))
    assert moved == same != other


@pytest.mark.parametrize(("count", "pieces", "changed"), [(100, range(100, 101), 1), (10_000, range(30, 200), 3)])
def test_a_changed_or_removed_file_leaves_most_pieces(count, pieces, changed):
    files = [described(f"{number}.txt", 10_000) for number in range(count)]
    before = identities(files)
    assert len(before) in pieces
    assert [extent.file for piece in cut(Source(path="."), files, 10**6) for extent in piece.extents] == files
    for edited in ([*files[:7], described("new.txt", 12), *files[8:]], files[:7] + files[8:]):
        assert len(set(identities(edited)) - set(before)) <= changed
