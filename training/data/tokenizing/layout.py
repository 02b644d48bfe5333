"""What a piece's store entry holds: `summary.json`, and shards 0, 1, ... of these files.

N.bin, N.idx   the tokens, in Megatron's format
N.documents    a DOCUMENT record each, sorted by hash: any holdout is a prefix of this table
N.mask         for supervised data, a byte per token: 1 if it is learned
"""

import struct

import numpy as np

INDEX_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, sequences, documents + 1.
INDEX_MAGIC = b"MMIDIDX\0\0"
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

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
