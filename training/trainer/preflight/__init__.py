"""Looks at the data and the model before a job is queued for them."""
