"""From files to batches: `tokenizing` determines the tokens, `loading` the batches."""
