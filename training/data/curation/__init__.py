"""Takes documents out of a source: by filters, as copies of others, and for overlapping what is evaluated on.

Each step looks at a piece's text and notes which records go. The piece is then tokenized without them.
"""
