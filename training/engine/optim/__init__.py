"""Optimizers, gradient clipping and loss scaling."""
