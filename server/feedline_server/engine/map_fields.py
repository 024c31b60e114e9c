"""Finds out which fields a Map needs made, and what it gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import Listed
from feedline_server.codecs.arrays import hollow
from feedline_server.engine.batch import BatchState
from feedline_server.engine.source_fields import image_name_of
from feedline_server.engine.stages import CallMap
from feedline_server.sources.base import Reader
from feedline_server.types.base import (
    TYPES,
    Ambiguous,
    Declared,
    Encoding,
    Field,
    List,
    Plain,
    Schema,
    Sparse,
    listed,
    lists_by_leader,
    of_type,
)
from feedline_server.types.boxes import Boxes
from feedline_server.types.classes import classes_of
from feedline_server.types.geometry import Matrix, OriginalSize
from feedline_server.types.inference import FRAME, Probe, declared_in, probe_of, typed
from feedline_server.types.masks import Mask
from feedline_server.types.spatial import PixelType, normalization_of, spatial_fields
from feedline_server.types.text import Json, PaddedTexts, Text
from feedline_server.types.tokens import still_tokenized
from feedline_server.usercode.forms import Forms
from feedline_server.usercode.policy import Call
from feedline_server.usercode.runner import Outcome, outline_of


def fields_given(op: pb.Map, schema: Schema) -> list[str]:
    """Those of `geometry=True` only if it asks. Otherwise it must keep the image's size."""
    if op.HasField("fields"):
        return list(op.fields.names)
    withheld = of_type(schema, Matrix, OriginalSize) if of_type(schema, Matrix) else []
    return [name for name in schema if name not in withheld]


def with_inputs(call: Call, schema: Schema, names: Iterable[str]) -> Call:
    """It says which of the fields that the code is given become Python's own values."""
    inputs = ((n, schema[n].type.python_form, isinstance(schema[n].type, List)) for n in names)
    return call._replace(inputs=tuple(each for each in inputs if any(each[1:])))


def fields_to_render(op: pb.Map, given: Sequence[str], schema: Schema) -> list[str]:
    """Boxes are dropped together with what follows them, so they are made together too."""
    for name in given:
        if name not in schema:
            raise SpecError(f"Map({op.function}) asks for {name!r}, among {listed(schema)}")
        if isinstance(schema[name].type, Sparse):
            raise SpecError(f"Map cannot take the sparse field {name!r}; leave it out with fields=")
    for names in lists_by_leader({n: f for n, f in schema.items() if f.item.is_moved}):
        left = [name for name in names if name not in given]
        if left and left != names:
            raise SpecError(f"Map({op.function}) needs {left[0]!r} too among its fields=")
    of_boxes = [n for n, field in schema.items() if isinstance(field.type, Boxes) or field.follows]
    needs_boxes = set(given).intersection(of_boxes) or any(
        each.follows or getattr(TYPES.get(each.kind), "finds_boxes", "")
        for each in declared_in(op.kinds).values()
    )
    return [name for name in schema if name in given or (needs_boxes and name in of_boxes)]


def declared_by(op: pb.Map, given: Sequence[str], schema: Schema) -> dict[str, Declared]:
    """A declared field that comes back under its name keeps its kind, if it still can."""
    carried = {
        name: field.type.declaration(field)._replace(is_carried=True)
        for name, field in schema.items()
        if name in given and (field.is_declared or isinstance(field.item.type, Json))
        if not _is_planar(field)
    }
    # A list stays one, though its items may have become something that no op takes.
    carried |= {
        name: Declared("list[plain]", is_carried=True)
        for name in of_type(schema, List)
        if name in given and name not in carried
    }
    for name, own in declared_in(op.kinds).items():
        if (old := carried.pop(name, None)) and old.kind == own.kind:
            own = own._replace(
                classes=own.classes or old.classes,
                flip_pairs=own.flip_pairs or old.flip_pairs,
                ignore=old.ignore if own.ignore is None else own.ignore,
            )
        carried[name] = own
    return carried


def _is_planar(field: Field) -> bool:
    normalization = normalization_of(field.item)
    return normalization is not None and normalization.planar


class MapTrial:
    """Runs a Map on the samples that are tried at the start, and keeps what typing them takes."""

    def __init__(
        self,
        call: CallMap,
        rendered: Sequence[str],
        declared: Mapping[str, Declared],
        exif: bool,
        keeps_geometry: bool,
    ) -> None:
        self.given, self.declared = call.names, declared
        self._call, self._exif, self.keeps_geometry = call, exif, keeps_geometry
        self._beside = [name for name in rendered if name not in call.names]
        self._kinds = {name: each.kind for name, each in declared.items()}
        # For each outcome's id(): the fields of its sample that the Map was not given. It holds the
        # outcome too, so that the id is not used again.
        self._surroundings: dict[int, tuple[Outcome, Probe]] = {}
        self._still_ragged: set[str] | None = None

    @property
    def still_ragged(self) -> list[str]:
        """What was ragged and was left alone stays so, whatever the samples happened to hold."""
        return sorted(self._still_ragged or ())

    def outcomes(self, batch: BatchState) -> list[Outcome]:
        outcomes = list(map(outline_of, self._call.outcomes(batch)))
        for row, outcome in enumerate(outcomes):
            if not isinstance(outcome, str):
                self._note_ragged(outcome, batch, row)
                self._surroundings[id(outcome)] = outcome, self._surroundings_of(batch, row)
        return outcomes

    def probes_of(self, outcomes: Sequence[Outcome]) -> list[Probe]:
        return [
            self._surroundings[id(each)][1] | probe_of(each, self._kinds, self._exif)
            for each in outcomes
            if not isinstance(each, str)
        ]

    def _note_ragged(self, outcome: dict[str, Array], batch: BatchState, row: int) -> None:
        untouched = {
            name
            for name in outcome.keys() & self._call.names
            if isinstance(column := batch.columns[name], Ragged)
            and getattr(outcome[name], "shape", None) == column[row].shape
        }
        untouched |= {
            name
            for name in outcome.keys() & self._call.names
            if isinstance(column := batch.columns[name], Listed)
            and isinstance(column.items, Ragged)
        }
        earlier = untouched if self._still_ragged is None else self._still_ragged
        self._still_ragged = untouched & earlier

    def _surroundings_of(self, batch: BatchState, row: int) -> Probe:
        probe = {name: hollow(batch.columns[name][row].shape, "uint8") for name in self._beside}
        if self.keeps_geometry and batch.scope and batch.scope.geometry:
            probe[FRAME] = hollow(batch.scope.geometry.sizes[row, ::-1].tolist(), "uint8")
        return probe


def schema_after(
    op: pb.Map,
    trial: MapTrial,
    forms: Forms,
    outcomes: Sequence[Outcome],
    before: Schema,
    reader: Reader,
) -> Schema:
    origin = f"Map({op.function})"
    kept = {name: field for name, field in before.items() if name not in trial.given}
    if taken := [name for name in forms.schema if name in kept and kept[name].is_moved]:
        raise SpecError(f"{origin} gives {taken[0]!r}, so that must be among its fields=")
    # A source's own fill, such as its pad token, holds for whatever has that field's name.
    stored = {
        name: replace(field, fill=own.fill) if (own := reader.info.schema.get(name)) else field
        for name, field in forms.schema.items()
    }
    # Strings that come back as they went in are still text, whatever they are now declared as.
    for name in trial.still_ragged:
        if isinstance(before[name].type, PaddedTexts) and stored[name].dtype == np.uint8:
            stored[name] = replace(stored[name], type=Text())
    merged = {name: stored.get(name) or kept[name] for name in _order(before, kept, stored)}
    probes, image_name = trial.probes_of(outcomes), image_name_of(reader)
    schema = typed(stored, trial.declared, probes, origin, merged if kept else None, image_name)
    first = next(iter(spatial_fields(schema)), "")
    if trial.keeps_geometry and first in kept and kept[first].type_as(PixelType).multiple != (1, 1):
        raise SpecError(
            f"{origin} takes away the first spatial field, whose size the ops and the boxes refer "
            f"to; add {first!r} and any boxes or keypoints to its fields="
        )
    boxes = of_type(schema, Boxes)
    renamed = [name for name in boxes if name not in before]
    for name in kept.keys() - stored.keys():
        if schema[name].follows not in (None, *boxes):
            schema[name] = schema[name].with_type(follows=renamed[0] if len(renamed) == 1 else None)
    for name in stored:
        field, old = schema[name], before.get(name)
        if field.encoding == Encoding.NAMES and not classes_of(field):
            raise SpecError(
                f"{origin} gives the class {name!r} as text, so it needs the list of names: "
                f"pass classes={{{name!r}: [...]}}"
            )
        # An image that has become CHW floats can no longer be moved with its mask or its boxes.
        is_plain = isinstance(field.type, Plain) and not field.is_declared
        if old and isinstance(old.type, PixelType) and is_plain:
            field = replace(field, type=Ambiguous(looks_like=old.type.kind))
        own, declared = reader.info.schema.get(name), trial.declared.get(name, Declared(""))
        if own and isinstance(own.type, Mask) and isinstance(field.type, Mask):
            is_default = own.type.has_default_fill and declared.ignore is None
            field = field.with_type(has_default_fill=field.type.has_default_fill or is_default)
        schema[name] = still_tokenized(field, old)
    return schema


def _order(before: Schema, kept: Schema, returned: Schema) -> list[str]:
    """A field that comes back has its old place. A new one goes before the next such, or last."""
    order = [name for name in before if name in kept or name in returned]
    place = len(order)
    for name in reversed(returned):
        if name in before:
            place = order.index(name)
        else:
            order.insert(place, name)
    return order
