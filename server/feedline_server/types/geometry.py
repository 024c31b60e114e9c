"""What became of each image: its size before the ops, and the matrix of all their transforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.fields import Array
from feedline_server.types.base import (
    Field,
    FieldType,
    MisfitError,
    Scope,
    SpatialColumn,
    Stored,
    geometric_among,
)


@dataclass(frozen=True)
class OriginalSize(FieldType):
    """The height and width. Its column has those that annotations state, or else zeros."""

    name = "original size"

    def attach(self, field: Field, column: Stored, scope: Scope) -> Array:
        assert scope.geometry is not None
        sizes, stated = scope.geometry.sizes, np.asarray(column)[:, ::-1]
        for row in np.flatnonzero(stated.all(axis=1) & (stated != sizes).any(axis=1)).tolist():
            own, wanted = (" by ".join(map(str, each[row])) for each in (sizes, stated))
            scope.failures.setdefault(
                row, f"it is {own}, not the size that its annotations state, {wanted}"
            )
        return sizes[:, ::-1]


class MatrixColumn(SpatialColumn):
    def lay_out(self) -> Array:
        matrices = np.asarray(self.column, np.float64)
        for transform in geometric_among(self.transforms):
            # Not by BLAS, whose rounding may depend on the batch and on the host.
            matrices = (transform.matrices[..., None] * matrices[:, None]).sum(axis=2)
        return matrices.astype(np.float32)


@dataclass(frozen=True)
class Matrix(FieldType):
    """From a point (x, y, 1) of the image as it was decoded, to that point as it is delivered."""

    name = "transform"
    has_place = True

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if field.shape != (3, 3):
            raise MisfitError("a transform is a 3 by 3 matrix")
        return replace(field, dtype=np.dtype(np.float32))

    def attach(self, field: Field, column: Stored, scope: Scope) -> MatrixColumn:
        return MatrixColumn(field, column, scope)
