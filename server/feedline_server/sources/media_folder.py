"""Sound or video in one subfolder for each class."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs import clips, sounds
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
from feedline_server.sources.image_files import Files
from feedline_server.sources.image_folder import scan
from feedline_server.storage.digest import digest
from feedline_server.types.base import TYPES, Encoding, Field, field_of, schema_of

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
        self._files, self._labels = Files(storage, source.root, found), found["label"]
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
        return self._files.sizes(records)

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        if not options.wants(self._name):
            return Samples({"label": self._labels[records]})
        files, failures = self._files.read(records, options.ahead)
        return Samples({self._name: files, "label": self._labels[records]}, failures)
