"""From a user's files to a step's batch: `reading`, then `tokenizing`, then `batches`."""
