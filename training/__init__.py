"""From settings and text to trained models: everything but the report."""

__version__ = "0.3.0"
