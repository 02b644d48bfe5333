import pytest
from filelock import FileLock

from tests.store.migrations.release import EXPERIMENT, FORMAT_1, run_release, unpack_release, write_inputs


@pytest.fixture(scope="session")
def release(shared_folder, request):
    """The folder of a release's code. A test can name another commit as an indirect parameter."""
    folder = shared_folder / (commit := getattr(request, "param", FORMAT_1))
    with FileLock(shared_folder / "release.lock"):
        return folder if folder.exists() else unpack_release(commit, folder)


@pytest.fixture
def released_lab(release, copied_lab):
    """A folder in which the release has run the whole experiment."""

    def work(lab):
        write_inputs(lab)
        run_release(release, lab)

    return copied_lab(f"lab of {release.name}", EXPERIMENT, work)
