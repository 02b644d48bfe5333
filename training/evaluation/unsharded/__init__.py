"""A checkpoint as a model in one process, for evaluation and export."""
