"""An image's height and width before the ops. Only a source gives it; it cannot be declared."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.kinds.base import Follower, Kind, Scope
from feedline_server.kinds.image import ImageFollower
from feedline_server.kinds.spatial import first_spatial
from feedline_server.schema import Field, Stored


class OriginalSizeFollower(Follower):
    """It checks the size that the annotations state, which is 0 if they state none."""

    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        super().__init__(field, column, scope)
        self._sizes = sizes = self.geometry.sizes
        stated = np.asarray(column)[:, ::-1]
        is_stated = stated.all(axis=1)
        # Swapped sides come from a tool that read the header and not its orientation.
        self.geometry.fail(
            is_stated & (np.sort(stated) != np.sort(sizes)).any(axis=1),
            "it is {width} by {height}, not the size that its annotations state",
        )
        is_doubtful = (stated != sizes).any(axis=1)
        if isinstance(image := scope.followers[first_spatial(scope)], ImageFollower):
            # A turn that keeps the size leaves no sign of which way the boxes were drawn.
            is_doubtful |= image.is_turned & (image.stored_sizes == sizes).all(axis=1)
        for row in np.flatnonzero(is_stated & is_doubtful).tolist():
            if row not in scope.failures:
                scope.notices.add("turned", row, _TURNED if scope.exif else _NOT_TURNED)

    def lay_out(self) -> Array:
        return self._sizes[:, ::-1]


_TURNED = (
    "is turned upright, but its annotations state its size as it is stored. If its boxes were "
    "drawn on it as stored too, they miss their objects: pass exif=False to the Pipeline"
)
_NOT_TURNED = (
    "is left as stored, but its annotations state its size with the sides swapped. If its boxes "
    "were drawn on it upright, they miss their objects: leave out exif=False"
)


class OriginalSize(Kind):
    name = "original size"
    follows_moves = False
    follower = OriginalSizeFollower
