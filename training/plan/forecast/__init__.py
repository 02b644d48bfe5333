"""The figures of `samerun plan`."""
