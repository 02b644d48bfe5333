"""What the jobs beside training run. `plan/actions.py` says which function belongs to which rule."""
