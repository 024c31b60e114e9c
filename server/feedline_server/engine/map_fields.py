"""Finds out which fields a Map needs made, and what it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from feedline.errors import SpecError
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.engine.draft import Draft
from feedline_server.engine.source_fields import image_name_of
from feedline_server.engine.stages import CallMap
from feedline_server.kinds.base import KINDS, is_moved
from feedline_server.kinds.spatial import spatial_fields
from feedline_server.kinds.typing import FRAME, Declared, declared_in, probe_of, typed
from feedline_server.schema import NAMES, SPARSE, Probe, Schema, hollow, listed, of_kind
from feedline_server.sources.base import Reader
from feedline_server.sources.tokenized import still_tokenized
from feedline_server.usercode.forms import Forms
from feedline_server.usercode.runner import Outcome, outline_of


def fields_to_render(op: pb.Map, given: Sequence[str], schema: Schema) -> list[str]:
    """Boxes are dropped together with what follows them, so they are made together too."""
    for name in given:
        if name not in schema:
            raise SpecError(f"Map({op.function}) asks for {name!r}, among {listed(schema)}")
        if schema[name].encoding == SPARSE:
            raise SpecError(f"Map cannot take the sparse field {name!r}; leave it out with fields=")
    of_boxes = [name for name, field in schema.items() if field.kind == "boxes" or field.follows]
    needs_boxes = set(given).intersection(of_boxes) or any(
        each.follows or KINDS[each.kind].of_boxes for each in declared_in(op.kinds).values()
    )
    return [name for name in schema if name in given or (needs_boxes and name in of_boxes)]


def declared_by(op: pb.Map, given: Sequence[str], schema: Schema) -> dict[str, Declared]:
    """A declared field that comes back under its name keeps its kind, if it still can."""
    carried = {
        name: Declared.carried_from(field)
        for name, field in schema.items()
        if field.is_declared and name in given
        if not (field.normalization and field.normalization.planar)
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

    def outcomes(self, draft: Draft) -> list[Outcome]:
        outcomes = list(map(outline_of, self._call.outcomes(draft)))
        for row, outcome in enumerate(outcomes):
            if not isinstance(outcome, str):
                self._note_ragged(outcome, draft, row)
                self._surroundings[id(outcome)] = outcome, self._surroundings_of(draft, row)
        return outcomes

    def probes_of(self, outcomes: Sequence[Outcome]) -> list[Probe]:
        return [
            self._surroundings[id(each)][1] | probe_of(each, self._kinds, self._exif)
            for each in outcomes
            if not isinstance(each, str)
        ]

    def _note_ragged(self, outcome: dict[str, Array], draft: Draft, row: int) -> None:
        untouched = {
            name
            for name in outcome.keys() & self._call.names
            if isinstance(column := draft.columns[name], Ragged)
            and outcome[name].shape == column[row].shape
        }
        earlier = untouched if self._still_ragged is None else self._still_ragged
        self._still_ragged = untouched & earlier

    def _surroundings_of(self, draft: Draft, row: int) -> Probe:
        probe = {name: hollow(draft.columns[name][row].shape, "uint8") for name in self._beside}
        if self.keeps_geometry and draft.scope and draft.scope.geometry:
            probe[FRAME] = hollow(draft.scope.geometry.sizes[row, ::-1].tolist(), "uint8")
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
    if taken := [name for name in forms.schema if name in kept and is_moved(kept[name])]:
        raise SpecError(f"{origin} gives {taken[0]!r}, so that must be among its fields=")
    # A source's own fill, such as its pad token, holds for whatever has that field's name.
    stored = {
        name: replace(field, fill=own.fill, has_default_fill=own.has_default_fill)
        if (own := reader.schema.get(name))
        else field
        for name, field in forms.schema.items()
    }
    # Text that comes back as it went in is still text, whatever it is now declared as.
    for name in trial.still_ragged:
        is_declared = name in trial.declared and not trial.declared[name].is_carried
        if is_declared and before[name].is_text and stored[name].dtype == before[name].dtype:
            stored[name] = replace(stored[name], is_text=True)
    merged = {name: stored.get(name) or kept[name] for name in _order(before, kept, stored)}
    probes, image_name = trial.probes_of(outcomes), image_name_of(reader)
    schema = typed(stored, trial.declared, probes, origin, merged if kept else None, image_name)
    first = next(iter(spatial_fields(schema)), "")
    if trial.keeps_geometry and first in kept and kept[first].multiple != (1, 1):
        raise SpecError(
            f"{origin} takes away the first spatial field, whose size the ops and the boxes refer "
            f"to; add {first!r} and any boxes or keypoints to its fields="
        )
    boxes = of_kind(schema, "boxes")
    renamed = [name for name in boxes if name not in before]
    for name in kept.keys() - stored.keys():
        if schema[name].follows not in (None, *boxes):
            schema[name] = replace(schema[name], follows=renamed[0] if len(renamed) == 1 else None)
    for name in stored:
        field, old = schema[name], before.get(name)
        if field.encoding == NAMES and not field.classes:
            raise SpecError(
                f"{origin} gives the class {name!r} as text, so it needs the list of names: "
                f"pass classes={{{name!r}: [...]}}"
            )
        # An image that has become CHW floats can no longer be moved with its mask or its boxes.
        if old and KINDS[old.kind].is_spatial and field.kind == "plain" and not field.is_declared:
            schema[name] = replace(field, looks_like=old.kind, must_follow=True)
    return schema | {name: still_tokenized(schema[name], before.get(name)) for name in stored}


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
