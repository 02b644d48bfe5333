"""How the gradients of a step's shares become one gradient, under `exact` with the same bits on any number of ranks."""
