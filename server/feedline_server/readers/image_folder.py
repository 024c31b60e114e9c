"""One subfolder for each class, in torchvision's order."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from feedline.errors import DataError, printable
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.readers.image_files import Files, ImageFiles
from feedline_server.readers.storage import Storage
from feedline_server.readers.store import Version

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2"),
)
# What archivers and file servers leave behind. Names that begin with a dot are left out too.
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def open_image_folder(source: pb.ImageFolder, storage: Storage) -> ImageFiles:
    root = source.root
    folders, loose = _entries(root, storage)
    classes = list(source.classes) or folders
    label_of = {name: label for label, name in enumerate(classes)}
    ignored = [name for name in loose if name.lower().endswith(IMAGE_SUFFIXES)]
    paths: list[str] = []
    versions: list[Version] = []
    labels: list[int] = []
    warnings = []
    for name in folders:
        before = len(paths)
        for path, version in images_under(root, name, storage, ignored):
            paths.append(path)
            versions.append(version)
        if len(paths) > before and name not in label_of:
            raise DataError(f"{root} has a folder {name!r} that is not in classes; add or move it")
        if len(paths) == before and not source.classes:
            warnings.append(f"{root}: the class {name!r} has no images, but still takes a label")
        labels += [label_of.get(name, -1)] * (len(paths) - before)
    if not paths:
        raise DataError(
            f"{root} has no images in subfolders; lay it out as ROOT/CLASS/IMAGE, with names that "
            f"end in one of {' '.join(IMAGE_SUFFIXES)}"
        )
    if ignored:
        warnings.append(
            f"{root}: {len(ignored)} files, such as {ignored[0]}, are not samples, as they are in "
            "no class's folder or lack an image's suffix"
        )
    names = list(source.classes) or [printable(name) for name in folders]
    index = {"label": np.array(labels, np.int64)}
    return ImageFiles(Files(storage, root, paths, versions), index, names, warnings)


def images_under(
    root: str, top: str, storage: Storage, ignored: list[str]
) -> Iterator[tuple[str, Version]]:
    """The images at any depth, by folder and then by name. Other files are added to `ignored`."""
    for folder, files in sorted(_walk(root, top, storage, ()), key=lambda found: found[0]):
        prefix = os.path.join(folder, "")
        for name, version in files.items():
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield prefix + name, version
            else:
                ignored.append(prefix + name)


def _entries(folder: str, storage: Storage) -> tuple[list[str], dict[str, Version]]:
    return storage.at(folder).entries(folder, lambda name: name.lower() not in _LITTER)


def _walk(
    root: str, folder: str, storage: Storage, above: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Version]]]:
    path = os.path.join(root, folder)
    real = os.path.realpath(path)
    if real in above:
        raise DataError(f"{path} links back to a folder that holds it; remove the link")
    folders, files = _entries(path, storage)
    yield folder, files
    for name in folders:
        yield from _walk(root, os.path.join(folder, name), storage, (*above, real))
