"""Stops the worse runs of a sweep early."""
