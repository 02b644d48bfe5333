"""What Snakemake would do wrong with its command line before the workflow starts.

It would unfold the aliases of a `--configfile` without end, and of an option that is given twice it drops the first.
"""

import argparse
from pathlib import Path

from training.errors import UserError, plain_errors
from training.settings.document import PastLimit, read_document


def refuse_endless_files(words: list[str]) -> None:
    """The profiles call this, since they are read first. Every other mistake is left to the workflow."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", action="append", default=[], type=Path)
    parser.add_argument("--config", "-C", nargs="*", action="append", default=[])
    with plain_errors():
        given = parser.parse_known_args(words)[0]
        for option, uses in vars(given).items():
            if lost := [word for use in uses[:-1] for word in use if word not in uses[-1]]:
                raise UserError(f"--{option} {lost[0]}: Snakemake drops it; put all values after a single --{option}")
        for file in given.configfile[-1] if given.configfile else []:
            try:
                read_document(file)
            except PastLimit:
                raise
            except UserError:
                continue
