"""One subfolder for each class, in torchvision's order."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import numpy as np

from feedline.errors import DataChangedError, DataError, printable
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.sources import listing
from feedline_server.sources.base import Opening, opens
from feedline_server.sources.image_files import Files, ImageFiles, table_of
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.filesystem import Version
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2"),
)
# What archivers and file servers leave behind. Names that begin with a dot are left out too.
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
# Of each folder that was listed.
_States = dict[str, list[int]]


class _Listed(Files):
    """Files that were not all looked at when the folder was opened."""

    def __init__(self, storage: Storage, source: pb.ImageFolder, table: Index) -> None:
        super().__init__(storage, source.root, table)
        self._source = source

    def read(
        self, records: Array, ahead: bool, is_hashed: bool = False
    ) -> tuple[Blobs, dict[int, str]]:
        try:
            return super().read(records, ahead, is_hashed)
        except DataChangedError as error:
            listing.discard(self._source)
            raise DataChangedError(
                f"{error}. If it changed before that, run `feedline index` again"
            ) from None


def suffixes_of(name: str, opening: Opening) -> tuple[str, ...]:
    """An array's file is a sample only for a field that is declared as what it can hold."""
    takes_arrays = opening.is_declared(name, pb.KIND_RASTER, pb.KIND_MASK, pb.KIND_INSTANCE_MASKS)
    return (*IMAGE_SUFFIXES, ".npy") if takes_arrays else IMAGE_SUFFIXES


@opens(pb.ImageFolder)
def open_image_folder(source: pb.ImageFolder, opening: Opening) -> ImageFiles:
    storage, suffixes = opening.storage, suffixes_of("image", opening)
    # A saved listing holds images alone.
    saved = listing.load(source, storage) if suffixes == IMAGE_SUFFIXES else None
    with storage.activity.stage(f"listing {source.root}", unit="files"):
        found = saved or scan(source, storage, suffixes)
    files = _Listed(storage, source, found) if saved else Files(storage, source.root, found)
    return ImageFiles(files, {"label": found["label"]}, found["classes"], found["warnings"])


def scan(
    source: pb.ImageFolder | pb.AudioFolder | pb.VideoFolder,
    storage: Storage,
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    things: str = "images",
) -> Index:
    """Looks at every file."""
    root = source.root
    states: _States = {}
    folders, loose = _entries(root, "", storage, states)
    classes = list(source.classes) or folders
    label_of = {name: label for label, name in enumerate(classes)}
    ignored = [name for name in loose if name.lower().endswith(suffixes)]
    paths: list[str] = []
    versions: list[Version] = []
    labels: list[int] = []
    warnings = []
    for name in folders:
        before = len(paths)
        for path, version in images_under(root, name, storage, suffixes, ignored, states):
            paths.append(path)
            versions.append(version)
        if len(paths) > before and name not in label_of:
            raise DataError(f"{root} has a folder {name!r} that is not in classes; add or move it")
        if len(paths) == before and not source.classes:
            warnings.append(f"{root}: the class {name!r} has no {things}, but still takes a label")
        labels += [label_of.get(name, -1)] * (len(paths) - before)
    if not paths:
        leaf, remedy = ("IMAGE", remedy_for_arrays(ignored)) if things == "images" else ("FILE", "")
        raise DataError(
            f"{root} has no {things} in subfolders; lay it out as ROOT/CLASS/{leaf}, with names "
            f"that end in one of {' '.join(suffixes)}{remedy}"
        )
    if ignored:
        warnings.append(
            f"{root}: {len(ignored)} files, such as {ignored[0]}, are not samples, as they are in "
            f"no class's folder or lack the suffix of {things}"
        )
    names = list(source.classes) or [printable(name) for name in folders]
    found = {"label": np.array(labels, np.int64), "classes": names, "warnings": warnings}
    return table_of(paths, versions) | found | {"folders": states}


def remedy_for_arrays(ignored: list[str]) -> str:
    has_arrays = any(name.lower().endswith(".npy") for name in ignored)
    return '; for .npy files, `declare` the field as a "raster" or a "mask"' * has_arrays


def images_under(
    root: str,
    top: str,
    storage: Storage,
    suffixes: tuple[str, ...],
    ignored: list[str],
    states: _States | None = None,
) -> Iterator[tuple[str, Version]]:
    """The images at any depth, by folder and then by name. Other files are added to `ignored`."""
    for folder, files in sorted(
        _walk(root, top, storage, (), {} if states is None else states), key=lambda found: found[0]
    ):
        prefix = os.path.join(folder, "")
        for name, version in files.items():
            if name.lower().endswith(suffixes):
                yield prefix + name, version
            else:
                ignored.append(prefix + name)


def _entries(
    root: str, folder: str, storage: Storage, states: _States
) -> tuple[list[str], dict[str, Version]]:
    path = os.path.join(root, folder) if folder else root
    with contextlib.suppress(OSError):  # First, so that a change during the listing shows.
        states[folder] = listing.state_of(path)
    folders, files = storage.at(path).entries(path, lambda name: name.lower() not in _LITTER)
    storage.activity.advance(len(files), "files")
    return folders, files


def _walk(
    root: str, folder: str, storage: Storage, above: tuple[str, ...], states: _States
) -> Iterator[tuple[str, dict[str, Version]]]:
    path = os.path.join(root, folder)
    real = os.path.realpath(path)
    if real in above:
        raise DataError(f"{path} links back to a folder that holds it; remove the link")
    folders, files = _entries(root, folder, storage, states)
    yield folder, files
    for name in folders:
        yield from _walk(root, os.path.join(folder, name), storage, (*above, real), states)
