"""Building, loading and exporting a plain model, and its loss."""
