"""One run as jobs see it: its spec, and what the store holds or lacks of it."""
