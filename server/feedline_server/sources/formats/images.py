"""Images with no labels, from folders and patterns."""

from __future__ import annotations

import os

from feedline.errors import DataError, SpecError
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.urls import split_query
from feedline_server.sources.base import OpenContext, opens
from feedline_server.sources.formats import strays
from feedline_server.sources.formats.folders import images_under, remedy_for_arrays, suffixes_of
from feedline_server.sources.formats.image_files import ImageFiles, locate
from feedline_server.storage.patterns import check_distinct, files_named
from feedline_server.system.refusing import refuse


@opens(pb.Images)
def open_images(source: pb.Images, opening: OpenContext) -> ImageFiles:
    patterns = [source.pattern, *source.more_patterns]
    paths = [path for each in patterns for path in _paths_of(each, opening)]
    check_distinct(paths)
    # The names are from there on, so that a copy in another place is the same data. `commonpath`
    # would spoil a URL.
    root, slash, _ = os.path.commonprefix(paths).rpartition("/")  # noqa: RUF071
    if not slash:
        raise SpecError("Images takes the files of one disk or store; join others with Concat")
    files, missing = locate(opening.storage, root + slash, [p[len(root) + 1 :] for p in paths])
    if missing:
        raise DataError(f"there is no file {paths[missing[0]]}")
    return ImageFiles(files, {})


def _paths_of(pattern: str, opening: OpenContext) -> list[str]:
    storage, suffixes, others = opening.storage, suffixes_of("image", opening), list[str]()
    if storage.is_folder(pattern):
        found = images_under(pattern, "", storage, suffixes, others)
        paths = [os.path.join(pattern, path) for path, _ in found]
        others = [os.path.join(pattern, path) for path in others]
    else:
        paths = []
        for path in files_named(storage, [pattern]):
            if strays.LITTER.isdisjoint(path.lower().split("/")):
                (paths if split_query(path)[0].lower().endswith(suffixes) else others).append(path)
    endings = f"images must end in one of {' '.join(suffixes)}{remedy_for_arrays(others)}"
    if not paths:
        raise DataError(f"{pattern} has no images; {endings}")
    if lost := strays.lost_data(others, paths):
        refuse(
            DataError(
                f"{len(lost)} files, such as {lost[0]}, look like data but would be left out, as "
                f"{endings}. Convert them, or give a pattern for the others, such as **/*.jpg"
            )
        )
    return paths
