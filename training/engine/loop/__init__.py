"""The training loop, and what each step is given: its batch, its rate and the weights to resume from."""
