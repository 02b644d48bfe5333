"""All that exists only to open what an earlier release has stored."""
