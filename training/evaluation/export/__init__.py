"""Writes a trained model for others to load."""
