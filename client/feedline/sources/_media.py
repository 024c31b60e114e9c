"""Sources of sound and of video."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.sources._base import Source, class_folder
from feedline.sources._choices import Derived
from feedline.spec.arguments import PathLike, check_class_folder, check_field_names
from feedline.spec.builder import several
from feedline.spec.parts import declarations_of, sources_in
from feedline.v1 import pipeline_pb2 as pb

__all__ = ["AudioFolder", "Spans", "VideoFolder"]


class AudioFolder(Source):
    """Recordings in a folder that has one subfolder for each class.

    The fields are `audio` (float32 mono), `sample_rate` and `label`. Samples are numbered by sorted
    class and then by path. The workers need the `audio` extra.

    Examples:
        >>> source = fl.sources.AudioFolder("data/sounds")

    Args:
        root: The folder. A class's files may be at any depth in its subfolder.
        classes: The subfolders' names, in the order of their labels. The default is all of them,
            sorted. For a validation folder, which may lack a class, pass the training Loader's
            `classes`.
        exclude: Patterns of the files and folders to leave out, such as `"*.wma"`. They match as in
            `ImageFolder`.
    """

    def __init__(
        self,
        root: PathLike,
        classes: Sequence[str] | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(**class_folder(root, classes, exclude))

    _check = staticmethod(check_class_folder)


class VideoFolder(Source):
    """Video clips in a folder that has one subfolder for each class.

    The fields are `video` (RGB uint8 of shape `(frames, height, width, 3)`) and `label`. Samples
    are numbered by sorted class and then by path. The workers need the `video` extra.

    Examples:
        >>> pipeline = fl.Pipeline(fl.sources.VideoFolder("data/clips"), [fl.ops.SampleFrames(8)])

    Args:
        root: The folder. A class's files may be at any depth in its subfolder.
        classes: The subfolders' names, in the order of their labels. The default is all of them,
            sorted. For a validation folder, which may lack a class, pass the training Loader's
            `classes`.
        exclude: Patterns of the files and folders to leave out. They match as in `ImageFolder`.
    """

    def __init__(
        self,
        root: PathLike,
        classes: Sequence[str] | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(**class_folder(root, classes, exclude))

    _check = staticmethod(check_class_folder)


def _leave_to(spans: pb.Spans, source: pb.Source) -> None:
    """Has a table give whole recordings to be cut. By itself it refuses rows that state parts."""
    if source.HasField("parquet"):  # Its arguments are a Table's first ones.
        given = {field.name: value for field, value in source.parquet.ListFields()}
        source.table.CopyFrom(pb.Table(**given))
    if not source.HasField("table"):
        return
    table = source.table
    table.whole_files, columns = True, dict(zip(table.fields, table.columns, strict=False))
    # NeMo leaves it out where it is 0.
    if columns.get(spans.start, spans.start) == "offset":
        table.fill_null = json.dumps({"offset": 0} | json.loads(table.fill_null or "{}"))
    # A clip's sound is a second field of the same file.
    files = {columns[name] for name in spans.fields if name in columns}
    spans.fields.extend([n for n in columns if columns[n] in files and n not in spans.fields])


class Spans(Derived):
    """A part of each sample's recording. `Source.spans` makes one.

    Examples:
        >>> manifest = fl.sources.Table("data/recordings/speech.json")
        >>> source = fl.sources.Spans(manifest, "audio_filepath", "offset", duration="duration")

    Args:
        source: The source whose samples state their parts.
        field: The field of sound or video, or a list of several.
        start: The field that has each part's start, in seconds.
        end: The field that has its end.
        duration: The field that has its duration.
    """

    def __init__(
        self,
        source: Source,
        field: str | Sequence[str],
        start: str | None,
        end: str | None = None,
        duration: str | None = None,
    ) -> None:
        times = {"start": start, "end": end, "duration": duration}
        for key, name in times.items():
            if not isinstance(name, str | None):
                raise SpecError(f"spans takes the name of a column as {key}=, not {name!r:.60}")
        super().__init__([source], "source", fields=several(field), **times)
        spans = self._message.spans
        for each in sources_in(spans.source):
            _leave_to(spans, each)
        declared = {each.field for each in declarations_of(self._message)}
        for name in (name for name in spans.fields if name not in declared):
            # Such as NeMo's audio_filepath.
            if len(kinds := {"audio", "video"} & set(re.split(r"[\W_]", name.lower()))) == 1:
                self._message.declared.add(field=name, kind=f"KIND_{kinds.pop().upper()}")

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        names = written.pop("fields")
        return {"field": names if names[1:] else names[0], "start": None} | written

    @staticmethod
    def _check(source: pb.Spans) -> None:
        times = list(filter(None, (source.start, source.end, source.duration)))
        if not (source.fields and times):
            raise SpecError("it needs a field, and the columns of its times")
        check_field_names([*source.fields, *times])
        if source.end and source.duration:
            raise SpecError("pass either end or duration")
