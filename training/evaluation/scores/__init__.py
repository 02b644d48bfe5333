"""Measures a model: its loss, benchmark tasks and text samples."""
