"""What every reader offers."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from feedline.fields import Array, Column


@dataclass
class Samples:
    """What was read for some ids, a row for each."""

    # Encoded. A row that failed is empty.
    images: list[bytes]
    columns: dict[str, Column]
    # Faults of the sample itself. A fault that may pass is raised instead.
    failures: dict[int, str] = field(default_factory=dict)


class Reader(Protocol):
    """A data set as it was when opened. Any number of threads may read from it."""

    size: int
    classes: Sequence[str]
    warnings: Sequence[str]
    # The same for a copy of the data set.
    fingerprint: str
    # Differs once any file's time does.
    stamp: str

    def read(self, ids: Array) -> Samples:
        """Raises DataChangedError rather than give other data than was opened."""

    def name(self, sample_id: int) -> str:
        """The file or record, for messages."""


def digest(*parts: bytes | Array) -> str:
    """Checkpoints hold fingerprints, so what goes into one must never change."""
    hashed = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.ravel().view(np.uint8).data
        hashed.update(len(data).to_bytes(8, "little"))
        hashed.update(data)
    return hashed.hexdigest()[:32]


def typed_labels(labels: Array) -> Array:
    """int64 if all of a source's labels are whole numbers, else float32."""
    whole = (np.abs(labels) < 2.0**63).all() and (labels == np.rint(labels)).all()
    return labels.astype(np.int64 if whole else np.float32)
