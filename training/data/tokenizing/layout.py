"""What a piece's store entry holds: `summary.json`, and shards 0, 1, ... of these files.

N.bin, N.idx   the tokens, in Megatron's format
N.documents    a DOCUMENT record each, sorted by hash: any holdout is a prefix of this table
N.mask         for supervised data, a byte per token: 1 if it is learned
N.records      for prompts, a line of JSON each: the prompt as a reward is given it, and the record's fields
"""

import struct

import numpy as np

INDEX_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, sequences, documents + 1.
INDEX_MAGIC = b"MMIDIDX\0\0"
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# In the summary, this and a field's name counts the prompts that have the field.
HAS_FIELD = "has field "

DOCUMENT = np.dtype(
    [
        ("hash", "<u8"),
        ("start", "<i8"),  # Its first token within the shard.
        ("tokens_before", "<i8"),  # Summed over the earlier records of this table.
        ("index", "<i4"),
        ("tokens", "<i4"),
        ("learned_tokens", "<i4"),
        ("learned_bytes", "<i4"),
    ]
)


def holdout_limit(holdout: float) -> int:
    """Documents with a hash below this are held out."""
    return int(holdout * 2**64)
