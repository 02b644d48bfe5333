"""Finds a device that computes wrongly, by computing a step again on others, and takes its steps back."""
