"""What every op offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.kinds.base import Columns, is_moved
from feedline_server.kinds.spatial import spatial_fields
from feedline_server.plan.draws import Draws
from feedline_server.plan.geometry import GeometryPlan, Origin
from feedline_server.schema import (
    CHANNELS_FIRST,
    FILE,
    RGB_KINDS,
    UNRELATED,
    Field,
    Schema,
    listed,
    of_kind,
)
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse

_Message = TypeVar("_Message")
# By the name of an op's message.
OPS: dict[str, type[Op[Any]]] = {}
# By topic: errors to raise when the pipeline is opened, unless a later op takes them back.
Objections = dict[str, SpecError]


class Op(Generic[_Message]):
    """An op at its place in a pipeline. A subclass with its message's name is registered."""

    # Whether a sample can come out differently in another epoch.
    is_random: ClassVar[bool] = False
    # A source's field of this name is taken to be of this kind, if it has none of that kind.
    implied_kind: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__name__ in pb.DESCRIPTOR.message_types_by_name:
            OPS[cls.__name__] = cls

    def __init__(self, arguments: _Message, schema: Schema, objections: Objections) -> None:
        self.name, self.arguments = type(self).__name__, arguments
        self.fields = tuple(self.acts_on(schema, objections))
        has_images = any(schema[name].kind in RGB_KINDS for name in self.fields)
        self.origin = Origin(self.name, self.fields, has_images)

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        """The fields that it changes. It raises SpecError if the schema does not suit it."""
        raise NotImplementedError

    def lacks(self, what: str, schema: Schema) -> SpecError:
        return SpecError(
            f"{self.name} has nothing to act on in {listed(schema)}: it needs {what}. "
            "To say what a field is, use `declare` on the source, or Map(kinds=)"
        )


def type_of(message: pb.Op) -> type[Op[Any]]:
    return OPS[member_of(message).DESCRIPTOR.name]


def op_of(message: pb.Op, schema: Schema, objections: Objections) -> Op[Any]:
    return type_of(message)(member_of(message), schema, objections)


class PlannedOp(Op[_Message]):
    """It only adds moves to a plan, so any run of these costs as few passes as one can."""

    def plan(self, geometry: GeometryPlan, draws: Draws) -> None:
        """Plans a whole batch at once."""
        raise NotImplementedError

    def apply(self, geometry: GeometryPlan, draws: Draws) -> None:
        geometry.origin = self.origin
        self.plan(geometry, draws)

    def refuse_unrelated(self, names: list[str], schema: Schema) -> None:
        for name in names:
            if schema[name].multiple == UNRELATED:
                raise SpecError(
                    f"{self.name} cannot give {name!r} the geometry of "
                    f"{spatial_fields(schema)[0]!r}, as its size is not a whole multiple of that "
                    "field's. Put the smallest first, with any channels last, or "
                    "bring them to one size in a Map"
                )


class GeometricOp(PlannedOp[_Message]):
    """It moves every field that has a place in the picture."""

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if not spatial_fields(schema):
            raise self.lacks("an image, as RGB uint8 HWC, or a raster or a mask", schema)
        self.refuse_unrelated(spatial_fields(schema), schema)
        for field in schema.values():
            if field.looks_like:
                refuse(SpecError(_left_behind(field, self.name)), field.name)
        return [name for name, field in schema.items() if is_moved(field)]


class ImageOp(PlannedOp[_Message]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if not (images := of_kind(schema, *RGB_KINDS)):
            raise self.lacks("an image, as RGB uint8 HWC", schema)
        return images


class ColumnOp(Op[_Message]):
    """It changes whole columns that have no place in the picture, such as tokens."""

    # The word of each token that it makes.
    vocabulary: Sequence[str] = ()
    # Whether it can be given columns that are still Pending.
    takes_pending: ClassVar[bool] = False

    @property
    def outputs(self) -> tuple[str, ...]:
        """The lists that it writes."""
        return self.fields

    def open(self, storage: Storage) -> str:
        """Reads any file that it needs, and gives a digest of that."""
        return ""

    def fields_after(self, schema: Schema) -> list[Field]:
        """Those that it adds, or whose type or shape it changes."""
        return []

    def lengths_after(self, lengths: Array) -> Array:
        """Of its output, so that a batch under a budget can be planned before it is made."""
        raise NotImplementedError

    def convert(self, batch: Columns, draws: Draws) -> None:
        raise NotImplementedError


def _left_behind(field: Field, op: str) -> str:
    looks = {FILE: "the files of images", CHANNELS_FIRST: "an image with its channels first"}.get(
        field.looks_like, f'the kind "{field.looks_like}"'
    )
    return (
        f"the field {field.name!r} cannot follow {op}, as {field.dtype} of shape {field.shape}, "
        f"though it looks like {looks}. {_how_to_declare(field)}"
    )


def _how_to_declare(field: Field) -> str:
    kind = "image" if field.looks_like == FILE else field.looks_like
    if kind == CHANNELS_FIRST:
        return (
            'Move its channels last and `declare` it, or declare it as "plain" to keep it as it is'
        )
    if field.kind == "class":
        return (
            f"To drop it with its boxes, pass follows={{{field.name!r}: ...}} to declare, or "
            'declare it as "plain" to keep it as it is'
        )
    return (
        f'Say what it is with source.declare({{{field.name!r}: "{kind}"}}) or Map(kinds=), or '
        'declare it as "plain" to keep it as it is'
    )
