"""Optimizers, gradient clipping, loss scaling and learning-rate schedules."""
