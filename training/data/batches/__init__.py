"""All code that determines training batches. It needs numpy alone."""
