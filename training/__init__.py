"""From settings and text to trained models: everything but the report."""
