"""The fields of media that an adapter's `fields=` leaves out, and that need not be decoded."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from feedline.loader.outputs import EXTRAS, OF_BATCH, OF_FIELD, Fields
from feedline.v1 import worker_pb2 as pb

_MEDIA = "image", "raster", "mask", "instance-masks", "audio", "video"
_Names = Collection[str] | bool | None


def unwanted_among(
    described: Sequence[pb.Field], fields: Fields, named: Iterable[_Names]
) -> list[str]:
    """`named` are the other arguments that name fields, such as `padded`."""
    if fields is None:
        return []
    owners = {f.name + end: f.name for end in ("_lengths", "_counts", "") for f in described}
    known = {*owners, *(prefix + name for prefix in ("", OF_BATCH) for name in EXTRAS)}
    # A mapping may be written either way round.
    ways = [[*fields.values()], [*fields]] if isinstance(fields, Mapping) else [_names_in(fields)]
    for way in ways:
        wanted = {name if name in owners else name.removeprefix(OF_FIELD) for name in way}
        if wanted <= known:
            kept = {owners.get(name) for each in (wanted, *named) for name in _names_in(each)}
            return [each.name for each in described if is_media(each) and each.name not in kept]
    # So that the error for an unknown name lists all the fields.
    return []


def _names_in(argument: _Names) -> Collection[str]:
    if argument is None or isinstance(argument, bool):
        return ()
    return [argument] if isinstance(argument, str) else argument


def is_media(field: pb.Field) -> bool:
    return field.kind.removeprefix("list[").removesuffix("]") in _MEDIA
