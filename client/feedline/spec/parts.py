"""Looks through a source's message for the sources that it is made of."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from feedline.errors import SpecError
from feedline.spec.declarations import kind_of, written
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import member_of
from feedline.wire.urls import is_url

Code = pb.Dataset | pb.Filter | pb.Map
# The name of a Stream's part that was given none, and a Stream's lanes by default.
ONLY_PART, LANES = "data", 8
_PATH_FIELDS = {
    *("root", "lst", "rec", "idx", "annotations", "images", "masks", "path", "pattern"),
    *("more_patterns", "tokenizer", "template_file", "vocabulary_of", "yaml"),
}


def parts_of(source: pb.Source) -> Sequence[pb.Source]:
    member = member_of(source)
    return [member.source] if hasattr(member, "source") else getattr(member, "sources", ())


def sources_in(source: pb.Source, depth: int = 0) -> Iterator[pb.Source]:
    """It and all that it holds. It refuses deep nesting, which protobuf cannot copy."""
    if depth > limits.SOURCE_NESTING:
        raise SpecError(
            f"the sources are nested over {limits.SOURCE_NESTING} deep; give Concat or Mix all "
            "their sources in one list"
        )
    yield source
    for part in parts_of(source):
        yield from sources_in(part, depth + 1)


def is_stream(source: pb.Source) -> bool:
    return source.HasField("stream") or source.packed.online


def as_stream(source: pb.Source) -> pb.Source:
    """By itself, an online Packed is a Stream of one part."""
    if not source.packed.online:
        return source
    stage = pb.Stream.Stage(weights=[1])
    whole = pb.Stream(sources=[source], names=[ONLY_PART], stages=[stage], lanes=LANES)
    return pb.Source(stream=whole)


def check_streams(source: pb.Source) -> None:
    """Nothing can choose among samples that have no end."""
    for part in parts_of(source):
        if part.HasField("stream") or (part.packed.online and not source.HasField("stream")):
            what = "a Stream" if part.HasField("stream") else "Packed with online=True"
            raise SpecError(
                f"{what} has no end, so {member_of(source).DESCRIPTOR.name} cannot take it. Split, "
                "filter or take from the documents first, and give one Stream all the parts"
            )


def give_text(source: pb.Source) -> None:
    """Has each TextLines in it give its lines, unless that was told how to make tokens of them."""
    lines = source.text_lines
    if source.HasField("text_lines"):
        lines.text = not (lines.tokenizer or lines.vocabulary or lines.vocabulary_of)
    for part in () if source.HasField("packed") else parts_of(source):
        give_text(part)


def give_conversations(source: pb.Source, ops: Sequence[pb.Op]) -> None:
    """If there is a Chat among the ops, has each table in it read the columns that Chat takes."""
    if not (chats := [op.chat for op in ops if op.HasField("chat")]):
        return
    if isinstance(member := member_of(source), pb.Table | pb.Parquet):
        with_images = takes_images(chats[0])
        member.conversations = (
            pb.CONVERSATIONS_WITH_IMAGES if with_images else pb.CONVERSATIONS_OF_TEXT
        )
    for part in () if source.HasField("packed") else parts_of(source):
        give_conversations(part, ops)


def takes_images(chat: pb.Chat) -> bool:
    return bool(chat.image_tokens or chat.image_patch)


def chats_in(source: pb.Source, ops: Sequence[pb.Op] = ()) -> list[pb.Chat]:
    prepared = (op for each in sources_in(source) for op in each.prepare.ops)
    return [op.chat for op in (*prepared, *ops) if op.HasField("chat")]


def attachments_in(source: pb.Source) -> list[pb.Attachment]:
    named = (each.select.attached for each in sources_in(source))
    return list({each.digest: each for each in named if each.digest}.values())


def code_in(pipeline: pb.Pipeline) -> list[Code]:
    sources = list(sources_in(pipeline.source))
    prepared = (op for each in sources for op in each.prepare.ops)
    members: Iterator[Any] = map(member_of, (*sources, *prepared, *pipeline.ops))
    return [each for each in members if isinstance(each, Code)]


def with_layout(source: pb.Source, layout: pb.Layout.ValueType) -> None:
    """Sets it only where it can matter, so that an earlier worker takes any other pipeline."""
    kinds = ("table", "parquet", "text_lines", "packed")
    matters = any(each.WhichOneof("kind") in kinds for each in sources_in(source))
    source.layout = layout if matters else pb.LAYOUT_WHOLE


def _places_of_paths(message: Any) -> Iterator[tuple[Any, Any]]:
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _places_of_paths(each)
        elif field.name in _PATH_FIELDS and field.type == field.TYPE_STRING:
            yield message, field


def urls_in(pipeline: pb.Pipeline) -> Iterator[str]:
    for message, field in _places_of_paths(pipeline):
        value = getattr(message, field.name)
        yield from filter(is_url, [value] if isinstance(value, str) else value)


def replace_urls(pipeline: pb.Pipeline, others: Mapping[str, str]) -> None:
    for message, field in list(_places_of_paths(pipeline)) if others else ():
        if isinstance(value := getattr(message, field.name), str):
            setattr(message, field.name, others.get(value, value))
        else:
            value[:] = [others.get(each, each) for each in value]


def target_in(code: Code) -> str:
    return code.factory if isinstance(code, pb.Dataset) else code.function


def declarations_of(source: pb.Source) -> list[pb.Declaration]:
    """Its own, and those of its parts. A part's `classes` stay with that part."""
    own = {each.field: each for each in source.declared}
    member, found = member_of(source), dict[str, pb.Declaration]()
    kept = member.fields if isinstance(member, pb.Concat | pb.Mix | pb.Stream) else ()
    # Packed gives fields of its own, so its part's declarations end there.
    for part in () if isinstance(member, pb.Packed) else parts_of(source):
        for each in map(copy.deepcopy, declarations_of(part)):
            each.ClearField("classes")
            is_replaced = isinstance(member, pb.Mix) and each.field == "source"
            if is_replaced or (kept and each.field not in kept):
                continue
            if found.setdefault(each.field, each) != each and each.field not in own:
                raise SpecError(
                    f"the sources of a {member.DESCRIPTOR.name} declare {each.field!r} as both "
                    f"{written([found[each.field]])} and {written([each])}; declare it alike in all"
                )
    for name, each in own.items():
        found[name] = overlaid(found.get(name), each)
    return list(found.values())


def overlaid(earlier: pb.Declaration | None, later: pb.Declaration) -> pb.Declaration:
    """As a second `declare` has it: the same kind keeps the options that are not given again."""
    if earlier is None or kind_of(earlier) != kind_of(later):
        return later
    merged = copy.deepcopy(earlier)
    for option, _ in later.ListFields():
        merged.ClearField(option.name)  # type: ignore[arg-type]
    merged.MergeFrom(later)
    return merged
