"""An experiment's results in Python: `samerun.load("config.yaml").metrics`. See docs/notebooks.md."""

from samerun.results import Results
from samerun.study import Study, load
from training.errors import UserError

__all__ = ["Results", "Study", "UserError", "load"]
