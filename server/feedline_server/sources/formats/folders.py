"""Images, sounds or clips in one subfolder for each class, in torchvision's order."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from feedline.errors import DataChangedError, DataError, printable
from feedline.fields import Array
from feedline.spec.declarations import KIND_NAMES
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs import clips, sounds
from feedline_server.digest import digest
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    SourceInfo,
    opens,
)
from feedline_server.sources.formats import strays
from feedline_server.sources.formats.image_files import Files, ImageFiles, table_of
from feedline_server.sources.formats.recording_files import RecordingFiles
from feedline_server.storage import index
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.filesystem import MISSING, Version, cache_folder
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse
from feedline_server.types.base import TYPES, Encoding, Field, field_of, schema_of

# The saved listing of a large image folder, which spares a look at each of its files. It is trusted
# while no folder has changed. A file that was rewritten in place leaves its folder as it was, so a
# few files are looked at too, and any other is caught when it is read.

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


IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2"),
)
# What phones save. They are photographs, though no decoder here reads them.
_UNREAD_SUFFIXES = (".heic", ".heif")
# Of each folder that was listed.
_States = dict[str, list[int]]
_Folder = pb.ImageFolder | pb.AudioFolder | pb.VideoFolder
_MOST_PATTERNS = 10
_HELD_OUT = {"val", "valid", "validation", "dev", "eval", "test", "testing"}


class _Listed(Files):
    """Files that were not all looked at when the folder was opened."""

    def __init__(self, storage: Storage, source: pb.ImageFolder, table: Index) -> None:
        super().__init__(storage, source.root, table)
        self._source = source

    def read(
        self, records: Array, is_hashed: bool = False, first_bytes: int | None = None
    ) -> tuple[Blobs, dict[int, str]]:
        try:
            return super().read(records, is_hashed, first_bytes)
        except DataChangedError as error:
            discard(self._source)
            raise DataChangedError(
                f"{error}. If it changed before that, run `feedline index` again"
            ) from None


def suffixes_of(name: str, opening: OpenContext) -> tuple[str, ...]:
    """An array's file is a sample only for a field that is declared as what it can hold."""
    takes_arrays = opening.is_declared(name, pb.KIND_RASTER, pb.KIND_MASK, pb.KIND_INSTANCE_MASKS)
    return (*IMAGE_SUFFIXES, ".npy") if takes_arrays else IMAGE_SUFFIXES


@opens(pb.ImageFolder)
def open_image_folder(source: pb.ImageFolder, opening: OpenContext) -> ImageFiles:
    storage, suffixes = opening.storage, suffixes_of("image", opening)
    # A saved listing holds images alone.
    saved = load(source, storage) if suffixes == IMAGE_SUFFIXES else None
    with storage.activity.stage(f"listing {source.root}", unit="files"):
        found = saved or scan(source, storage, suffixes)
    files = _Listed(storage, source, found) if saved else Files(storage, source.root, found)
    return ImageFiles(files, {"label": found["label"]}, found["classes"])


def scan(
    source: _Folder,
    storage: Storage,
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    things: str = "images",
    originals: tuple[str, ...] = (),
) -> Index:
    """Looks at every file. One that ends in `originals` gives way to a converted copy beside it."""
    root, excluded = source.root, strays.matcher(source.exclude) if source.exclude else None

    def kept(names: Iterable[str]) -> list[str]:
        return [name for name in names if not (excluded and excluded.search(f"/{name}"))]

    states: _States = {}
    folders, loose = _entries(root, "", storage, states)
    folders = kept(folders)
    label_of = {name: label for label, name in enumerate(source.classes or folders)}
    paths: list[str] = []
    versions: list[Version] = []
    labels: list[int] = []
    others: list[str] = []
    # The folders that have files, and no sample among them.
    unused: list[str] = []
    for name in folders:
        ignored: list[str] = []
        found = dict(images_under(root, name, storage, suffixes, ignored, states))
        if excluded:
            found, ignored = {path: found[path] for path in kept(found)}, kept(ignored)
        if originals:
            copies = {strays.stem_of(p) for p in found if not p.lower().endswith(originals)}
            found = {
                path: version
                for path, version in found.items()
                if not (path.lower().endswith(originals) and strays.stem_of(path) in copies)
            }
        if found and name not in label_of:
            raise DataError(
                f"{root} has a folder {name!r} that is not in classes; add it, or pass "
                f"exclude={['/' + name]}"
            )
        paths += found
        versions += found.values()
        labels += [label_of.get(name, -1)] * len(found)
        others += ignored
        unused += [name] if ignored and not found else []
    lost = strays.lost_data(others, paths)
    if not paths:
        leaf, remedy = ("IMAGE", remedy_for_arrays(others)) if things == "images" else ("FILE", "")
        only = f", only files such as {lost[0]}" if lost else ""
        raise DataError(
            f"{root} has no {things} in subfolders{only}; lay it out as ROOT/CLASS/{leaf}, with "
            f"names that end in one of {' '.join(suffixes)}{remedy}"
        )
    if lost:
        remedy = remedy_for_arrays(lost) if things == "images" else ""
        _refuse_left_out(
            source,
            f"{len(lost)} files, such as {lost[0]}, look like data but would be left out, as "
            f"{things} must end in one of {' '.join(suffixes)}. Convert or rename them{remedy}",
            [f"*{end}" if (end := _suffix_of(path)) else f"/{path}" for path in lost],
        )
    media = (*suffixes, *_UNREAD_SUFFIXES)
    if lost := [n for n in kept(loose) if n.lower().endswith(media) and not strays.is_note(n)]:
        _refuse_left_out(
            source,
            f"{len(lost)} files, such as {lost[0]}, would be left out, as they are in no class's "
            "folder. Move them into one",
            [f"/*{_suffix_of(name)}" for name in lost],
        )
    if unused and not source.classes:
        _refuse_left_out(
            source,
            f"the folder {unused[0]!r} has files but no {things}, and would still take a label. If "
            "it is a class, name all the classes with classes=",
            [f"/{name}" for name in unused],
        )
    if not source.classes:
        _refuse_splits(root, folders, paths)
    names = list(source.classes) or [printable(name) for name in folders]
    labelled = {"label": np.array(labels, np.int64), "classes": names}
    return table_of(paths, versions) | labelled | {"folders": states}


def _refuse_splits(root: str, folders: list[str], paths: list[str]) -> None:
    """The folder above a data set's splits would mix them, with the splits for its classes."""
    training = next((name for name in folders if name.lower() in ("train", "training")), None)
    if training is None or _HELD_OUT.isdisjoint(map(str.lower, folders)):
        return
    if any(path.startswith(f"{training}/") and path.count("/") > 1 for path in paths):
        refuse(
            DataError(
                f"{root} holds splits, and not classes; open one of them, such as "
                f"{os.path.join(root, training)}. If they are classes, name them with classes="
            )
        )


def _suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _refuse_left_out(source: _Folder, fault: str, patterns: list[str]) -> None:
    more = list(dict.fromkeys(patterns))
    exclude = [*source.exclude, *more[:_MOST_PATTERNS]]
    rest = " and so on" * (len(more) > _MOST_PATTERNS)
    refuse(DataError(f"{source.root}: {fault}; or to go without, pass {exclude=}{rest}"))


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
        states[folder] = state_of(path)
    folders, files = storage.at(path).entries(path, lambda name: name.lower() not in strays.LITTER)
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


# Few tools read these, so a folder often has a WAV copy beside each, which is the same sample.
_AAC_SUFFIXES = (".m4a", ".aac")


def media_field(name: str, kind: str) -> Field:
    """For files that a source knows to be "audio" or "video"."""
    dtype, shape = (np.float32, (-1,)) if kind == "audio" else (np.uint8, (-1, -1, -1, 3))
    return field_of(name, dtype, shape, TYPES[kind](), encoding=Encoding.FILE, is_declared=True)


@opens(pb.AudioFolder)
@opens(pb.VideoFolder)
class MediaFolderReader(Reader):
    def __init__(self, source: pb.AudioFolder | pb.VideoFolder, opening: OpenContext) -> None:
        is_audio, storage = isinstance(source, pb.AudioFolder), opening.storage
        self._name, suffixes = ("audio", sounds.SUFFIXES) if is_audio else ("video", clips.SUFFIXES)
        originals = _AAC_SUFFIXES if is_audio else ()
        with storage.activity.stage(f"listing {source.root}", unit="files"):
            found = scan(source, storage, suffixes, f"{self._name} files", originals)
        self._files, self._labels = RecordingFiles(storage, source.root, found), found["label"]
        self._is_decoded = all(
            KIND_NAMES[d.kind] in ("audio", "video")
            for d in opening.declared
            if d.field == self._name
        )
        self.info = SourceInfo(
            IdMap(self._files.count),
            schema_of([media_field(self._name, self._name), field_of("label", np.int64)]),
            digest(*self._files.contents, self._labels),
            digest(self._files.times),
            classes=found["classes"],
        )

    def name(self, record: int) -> str:
        return self._files.path(record)

    def read_sizes(self, records: Array) -> Array:
        return (self._files.read_sizes if self._is_decoded else self._files.sizes)(records)

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        if not options.wants(self._name):
            return Samples({"label": self._labels[records]})
        files, failures = (self._files.recordings if self._is_decoded else self._files.read)(
            records
        )
        return Samples({self._name: files, "label": self._labels[records]}, failures)
