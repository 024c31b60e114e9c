"""An image's height and width before the ops. Only a source gives it; it cannot be declared."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.kinds.base import Follower, Kind, Scope
from feedline_server.schema import Field, Stored


class OriginalSizeFollower(Follower):
    """It checks the size that the annotations state, which is 0 if they state none."""

    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        super().__init__(field, column, scope)
        self._sizes = sizes = self.geometry.sizes
        stated = np.asarray(column)[:, ::-1]
        for row in np.flatnonzero(stated.all(axis=1) & (stated != sizes).any(axis=1)).tolist():
            own, wanted = (" by ".join(map(str, each[row])) for each in (sizes, stated))
            scope.failures.setdefault(
                row, f"it is {own}, not the size that its annotations state, {wanted}"
            )

    def lay_out(self) -> Array:
        return self._sizes[:, ::-1]


class OriginalSize(Kind):
    name = "original size"
    follows_moves = False
    follower = OriginalSizeFollower
