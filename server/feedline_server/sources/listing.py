"""The saved listing of a large image folder, which spares a look at each of its files.

It is trusted while no folder has changed. A file that was rewritten in place leaves its folder as
it was, so a few files are looked at too, and any other is caught when it is read.
"""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path

import numpy as np

from feedline.v1 import pipeline_pb2 as pb
from feedline_server.sources.image_files import Files
from feedline_server.storage import index
from feedline_server.storage.digest import digest
from feedline_server.storage.filesystem import MISSING, cache_folder
from feedline_server.storage.storage import Storage

FORMAT_VERSION = 2
# Fewer are looked at in about a second, and so always are.
FEWEST_FILES = 100_000
_SPOT_CHECKS = 1000
_log = logging.getLogger(__name__)


def path_of(source: pb.ImageFolder) -> Path:
    names = [os.path.realpath(source.root), *source.classes, *(f"/{e}" for e in source.exclude)]
    return cache_folder() / f"{digest(*map(os.fsencode, names))}.listing"


def state_of(folder: str) -> list[int]:
    """Numbers that change when a file in it is added, removed or renamed."""
    status = os.stat(folder)
    return [status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def save(source: pb.ImageFolder, listing: index.Index) -> None:
    index.save(path_of(source), FORMAT_VERSION, listing)


def discard(source: pb.ImageFolder) -> None:
    with contextlib.suppress(OSError):
        path_of(source).unlink()


def load(source: pb.ImageFolder, storage: Storage) -> index.Index | None:
    root = source.root
    try:
        version, listing = index.load(path_of(source))
        if version != FORMAT_VERSION:
            raise ValueError("it has another format")
        files = Files(storage, root, listing)
        spots = np.linspace(0, files.count - 1, _SPOT_CHECKS, dtype=np.int64)
        # No read would notice that a broken link has been mended.
        chosen = np.union1d(spots, np.flatnonzero(listing["versions"][:, 0] == MISSING.size))
        # First, since this also checks the data roots.
        versions = storage.at(root).versions(list(map(files.path, chosen)))
        folders = listing["folders"]
        if (versions != listing["versions"][chosen]).any() or any(
            state_of(os.path.join(root, folder)) != state for folder, state in folders.items()
        ):
            raise ValueError("files have changed")
    except (OSError, ValueError) as error:
        if os.path.exists(path_of(source)):
            _log.warning(
                "the saved listing of %r is ignored (%s); run `feedline index` again",
                *(root, error),
                extra={"event": "index_ignored"},
            )
        return None
    return listing
