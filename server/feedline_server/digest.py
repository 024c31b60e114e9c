"""The hash behind fingerprints and the names of indexes."""

from __future__ import annotations

import hashlib

import numpy as np

from feedline.fields import Array


def digest(*parts: bytes | Array) -> str:
    """Checkpoints hold fingerprints, so what goes into one must never change."""
    hashed = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.ravel().view(np.uint8).data
        hashed.update(len(data).to_bytes(8, "little"))
        hashed.update(data)
    return hashed.hexdigest()[:32]
