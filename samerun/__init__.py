"""An experiment's results in Python: `samerun.load("config.yaml").metrics`. See docs/using-results.md."""

from samerun.results import Results
from samerun.study import Study, load
from training import __version__
from training.errors import UserError

__all__ = ["Results", "Study", "UserError", "__version__", "load"]
