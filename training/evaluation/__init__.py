"""What is made from a checkpoint: its scores and its export."""
