"""Runs samerun's Python inside `resources.container`."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from training.errors import UserError
from training.launch.private import keep_private, revealed
from training.launch.shell import import_from
from training.settings.resources import Container
from training.store.run.spec import RunSpec


def with_folders(container: Container | None, folders: Iterable[Path], files: Iterable[str]) -> Container | None:
    """Also mounts the working folder, these folders and those of these files, each under its own name."""
    if not container:
        return None
    needed = {Path.cwd(), *folders, *(form.parent for file in files for form in (Path(file), Path(file).resolve()))}
    outermost: list[Path] = []
    for folder in sorted({form for path in needed for form in (path.absolute(), path.resolve())}):
        if folder != Path("/") and not any(folder.is_relative_to(other) for other in outermost):
            outermost.append(folder)
    if odd := [folder for folder in outermost if set(str(folder)) & set(",:")]:
        raise UserError(f"resources.container: {odd[0]} cannot be mounted, since its name has a comma or a colon")
    return container.model_copy(update={"mounts": [*map(str, outermost), *container.mounts]})


def for_run(spec: RunSpec) -> Container | None:
    folders = [spec.store, *map(Path, filter(None, (spec.engine.tokenizer, spec.engine.pretrained)))]
    return with_folders(spec.settings.resources.container, folders, spec.read_in_place)


def after_srun(container: Container | None, python: str, code: Path, *, gpus: bool) -> list[str]:
    """What follows `srun` to start a Python that imports the snapshot `code`. `python` is for no container."""
    if not container:
        return [python, "-P"]
    # An image may set a PYTHONPATH of its own. `exec` leaves no shell between Slurm's signals and Python.
    inside = ["sh", "-c", f'{import_from(code)}; exec {shlex.quote(container.python)} -P "$@"', "sh"]
    mounts = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts)
    if container.runtime == "pyxis":
        places = [f"--container-mounts={mounts}", f"--container-workdir={Path.cwd()}"]
        return [f"--container-image={container.image}", *places, *revealed(container.options), *inside]
    options = [*(["--nv"] if gpus else []), f"--pwd={Path.cwd()}", f"--bind={mounts}", *revealed(container.options)]
    return ["apptainer", "exec", *options, container.image, *inside]


def side_job_python(container: Container | None, python: str, code: Path, *, gpus: bool) -> list[str]:
    """Pyxis is a plugin of srun, which a job of one process does not need otherwise."""
    srun = ["srun", "--export=ALL"] if container and container.runtime == "pyxis" else []
    words = [*srun, *after_srun(container, python, code, gpus=gpus)]
    return ["sh", str(keep_private(f'exec {shlex.join(words)} "$@"\n'))] if container and container.options else words
