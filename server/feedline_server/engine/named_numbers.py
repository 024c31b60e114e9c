"""States what a source's numbers stand for, so that the Loaders of a process can compare them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from feedline._parts import sources_in
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Numbering
from feedline.wire.arguments import member_of
from feedline_server.engine.compile import Program
from feedline_server.sources.base import Reader
from feedline_server.types.base import Field, Sparse
from feedline_server.types.classes import Class, classes_of

# Labels may count from above 0, and then a field's list begins with these.
_BLANK = re.compile(r"<\d+>")
_TAKE_CLASSES = (pb.ImageFolder, pb.AudioFolder, pb.VideoFolder, pb.Coco)


def numberings_of(source: pb.Source, reader: Reader, program: Program) -> Iterator[Numbering]:
    sources = list(sources_in(source))
    for name, field in program.source_schema.items():
        if name not in program.schema:
            continue
        if isinstance(field.type, Sparse) and (
            files := [s.lib_svm for s in sources if s.HasField("lib_svm")]
        ):
            guess = field.type.guessed_first_index
            first = int(not files[0].zero_based) if guess is None else guess
            argument = "" if guess is None else "zero_based="
            yield Numbering(field=name, things="features", argument=argument, first_index=first)
        elif names := _classes_of(field, reader, sources):
            yield Numbering(
                field=name,
                things="classes",
                names=() if names == list(program.classes) else names,
                argument=_argument_for_classes(name, sources),
            )
    texts = [each.text_lines for each in sources if each.HasField("text_lines")]
    if reader.info.vocabulary and texts and not any(each.tokenizer or each.text for each in texts):
        is_stated = any(each.vocabulary or each.vocabulary_of for each in texts)
        yield Numbering(field="tokens", things="words", argument="" if is_stated else "vocabulary=")


def _classes_of(field: Field, reader: Reader, sources: Sequence[pb.Source]) -> list[str]:
    names = classes_of(field)
    # Users' code numbers its labels as it likes, whatever its own list of classes says.
    if not isinstance(field.item.type, Class) and not any(
        each.HasField("dataset") for each in sources
    ):
        names = tuple(reader.info.classes_of(field.name))
    return list(itertools.dropwhile(_BLANK.fullmatch, names))


def _argument_for_classes(name: str, sources: Sequence[pb.Source]) -> str:
    """Empty if the user has given the classes."""
    declared = [each for source in sources for each in source.declared if each.field == name]
    members = map(member_of, sources if name in ("label", "classes") else ())
    lists = [each.classes for each in members if isinstance(each, _TAKE_CLASSES)]
    if any(lists) or any(each.classes for each in declared):
        return ""
    return "classes=" if lists else f".declare(classes={{{name!r}: [...]}})"
