"""`samerun doctor`: one short job that tries out what a long run depends on."""
