"""Adds up the gradients of a step's micro-batches, under `exact` with the same bits on any number of ranks."""
