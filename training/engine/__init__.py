"""One training step on any number of ranks."""
