"""Mixture search: how the loss depends on the sources' shares, and the shares that should do best."""
