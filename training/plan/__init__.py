"""From settings to the tasks that are still to do. Imports neither torch nor transformers."""
