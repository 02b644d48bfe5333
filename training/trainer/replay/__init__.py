"""Training steps again and holding them to their record: for `samerun verify`, or for what was not kept."""
