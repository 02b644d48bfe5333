"""What the store holds about a run, put together as the public result files."""
