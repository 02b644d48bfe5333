"""Speed, memory and endurance, measured outside the tests."""
