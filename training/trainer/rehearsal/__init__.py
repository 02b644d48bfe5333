"""A training step acted out on tensors without values, to learn what it needs before any device is asked for."""
