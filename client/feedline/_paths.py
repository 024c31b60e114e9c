"""The paths that sources and ops are given. Workers open them, so they are made absolute."""

from __future__ import annotations

import os

from feedline.errors import SpecError

PathLike = str | os.PathLike[str]


def absolute(path: PathLike | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SpecError(f"{path!r} is not a path")
    if os.fspath(path).startswith("s3://"):
        return os.fspath(path)
    # Not abspath, which would fold "link/.." into the wrong folder.
    return os.path.join(os.getcwd(), os.path.expanduser(path))
