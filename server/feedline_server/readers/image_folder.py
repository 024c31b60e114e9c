"""One subfolder for each class, in torchvision's order."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from feedline.errors import DataError, printable
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.readers.image_files import MISSING, Files, ImageFiles
from feedline_server.readers.storage import Storage, Version, is_missing

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2"),
)
# What archivers and file servers leave behind. Names that begin with a dot are left out too.
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def open_image_folder(source: pb.ImageFolder, storage: Storage) -> ImageFiles:
    root = source.root
    storage.check(root)
    folders, loose = _entries(root, storage)
    classes = list(source.classes) or folders
    label_of = {name: label for label, name in enumerate(classes)}
    ignored = [entry.name for entry in loose if entry.name.lower().endswith(_SUFFIXES)]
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
            f"end in one of {' '.join(_SUFFIXES)}"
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
        for entry in files:
            if entry.name.lower().endswith(_SUFFIXES):
                yield prefix + entry.name, _version(entry)
            else:
                ignored.append(prefix + entry.name)


def _entries(folder: str, storage: Storage) -> tuple[list[str], list[os.DirEntry[str]]]:
    """The sorted subfolders and files."""
    with os.scandir(folder) as listing:
        entries = [e for e in listing if e.name[0] != "." and e.name.lower() not in _LITTER]
    entries.sort(key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_symlink():
            storage.check(entry.path)
    return [e.name for e in entries if e.is_dir()], [e for e in entries if not e.is_dir()]


def _walk(
    root: str, folder: str, storage: Storage, above: tuple[str, ...]
) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    path = os.path.join(root, folder)
    real = os.path.realpath(path)
    if real in above:
        raise DataError(f"{path} links back to a folder that holds it; remove the link")
    folders, files = _entries(path, storage)
    yield folder, files
    for name in folders:
        yield from _walk(root, os.path.join(folder, name), storage, (*above, real))


def _version(entry: os.DirEntry[str]) -> Version:
    try:
        return Version.of(entry.stat()) if entry.is_file() else MISSING
    except OSError as error:
        if is_missing(error):
            return MISSING
        raise
