"""Going back after a spike of the loss. The rule itself decides bits, and so is `engine/loop/rollback.py`."""
