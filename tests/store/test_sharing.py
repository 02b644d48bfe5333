"""One store for several folders and several users."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.lab import Lab
from training.errors import UserError
from training.store import sharing
from training.store.store import Store


def test_folders_with_the_same_name_and_a_linked_store_are_told_apart(finished_lab, new_lab, tmp_path, capsys):
    first, store = finished_lab, tmp_path / "lab store"
    first.store.rename(store)
    first.store.symlink_to(store)
    first.run(())
    fresh, copy = new_lab({"seed": 1}), new_lab({"seed": 2})
    fresh.store.symlink_to(store)
    copy.store.symlink_to(store)
    shutil.copytree(first.results, copy.results, symlinks=True)  # with the experiment's id in it
    for other in (fresh, copy):
        other.run(())
        assert other.samerun("gc", "--delete", "--forget-missing") == 0
    assert first.kept() == {12: True} and {action.stage for action in first.stale()} <= {"publish", "plots", "report"}

    first.folder = first.folder.rename(tmp_path / "moved")
    capsys.readouterr()
    assert fresh.samerun("gc", "--delete") == 0
    assert "is gone or not mounted" in capsys.readouterr().out and first.kept() == {12: True}
    first.run(())
    assert fresh.samerun("gc", "--delete") == 0
    assert "is gone" not in capsys.readouterr().out and len(list(store.glob("experiments/*"))) == 3


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="becoming other users needs root")
def test_two_users_of_one_group():
    group, users = 64990, (64991, 64992)

    def call(user, lab, *words, succeeds=True):
        # Reading is allowed everywhere, since Python may lie in root's home. What may be read is asserted below.
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", f"--groups={group}"]
        become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        environment = os.environ | {"HOME": str(lab.folder), "USER": f"user{user}", "LOGNAME": f"user{user}"}
        command = [*become, sys.executable, "-m", *words]
        done = subprocess.run(command, cwd=lab.folder, env=environment, umask=0o077, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        (store := Path(name, "store")).mkdir()
        os.chown(store, users[0], group)
        settings = {"store": str(store), "evaluation.inline": True, "checkpoint": {"keep_last": 1}}
        first, second = labs = [Lab(Path(name, str(user)), settings) for user in users]
        for user, lab in zip(users, labs, strict=True):
            subprocess.run(["chown", "-R", f"{user}:{user}", lab.folder], check=True)
        snakemake = ("snakemake", "--profile", "local", "all")
        call(users[0], first, "training.cli", "prepare")
        assert "chmod -R g+rwX" in call(users[1], second, *snakemake, succeeds=False)

        subprocess.run(["chgrp", "-R", str(group), store], check=True)
        subprocess.run(["chmod", "-R", "g+rwX", store], check=True)
        call(users[0], first, "training.cli", "check")
        call(users[0], first, *snakemake)
        second.set({"train.steps": 15})
        call(users[1], second, *snakemake)
        assert [(a["first_step"], a["last_step"]) for a in second.manifest()["allocations"]] == [(1, 12), (13, 15)]
        call(users[1], second, "training.cli", "gc", "--delete")
        call(users[1], second, "training.cli", "check", "--deep")
        assert first.kept() == {12: True}
        files = {path: path.stat() for path in store.rglob("*") if "__pycache__" not in path.parts}
        assert {status.st_uid for status in files.values()} == set(users)
        assert [
            path for path, status in files.items() if (status.st_gid, status.st_mode & 0o060) != (group, 0o060)
        ] == []


def no_flock(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.mark.parametrize(
    ("stand_in", "cause"), [(no_flock, "Function not implemented"), (lambda *_: None, "grants the same lock twice")]
)
def test_a_file_system_without_working_flock_is_refused(tmp_path, monkeypatch, stand_in, cause):
    monkeypatch.setattr(fcntl, "flock", stand_in)
    with pytest.raises(UserError, match=f"flock does not work on the file system of {tmp_path} .*{cause}"):
        Store(tmp_path).open_for_writing()
    assert not list(tmp_path.iterdir())


def test_locks_of_one_node_do_for_one_node_only(tmp_path, monkeypatch):
    (stand_in := tmp_path / "mounts").write_text(f"a / ext4 rw 0 0\nb {tmp_path} lustre rw,localflock 0 0\n")
    monkeypatch.setattr(sharing, "MOUNTS", stand_in)
    Store(tmp_path / "store").open_for_writing()
    with pytest.raises(UserError, match="mounted with localflock"):
        Store(tmp_path / "store").open_for_writing(across_nodes=True)
