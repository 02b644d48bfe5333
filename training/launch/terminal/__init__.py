"""What the user sees while runs train: a table of the runs, live or as plain lines."""
