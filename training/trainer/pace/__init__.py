"""Finds a node that is much slower than the others, and so holds them all up."""
