"""What every op offers."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.draws import Draws
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse
from feedline_server.transforms.base import Origin
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Ambiguous, BatchView, Field, Schema, listed, of_type
from feedline_server.types.classes import Class
from feedline_server.types.inference import CHANNELS_FIRST, IMAGE_FILES
from feedline_server.types.spatial import UNRELATED, PixelType, Rgb, spatial_fields

_Message = TypeVar("_Message")
# By the name of an op's message.
OPS: dict[str, type[Op[Any]]] = {}
# By topic: errors to raise when the pipeline is opened, unless a later op takes them back.
Objections = dict[str, SpecError]


class NothingToActOnError(SpecError):
    """It is no fault if the op acts on the items of a list instead."""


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
        has_images = any(isinstance(schema[name].type, Rgb) for name in self.fields)
        self.origin = Origin(self.name, self.fields, has_images)

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        """The fields that it changes. It raises SpecError if the schema does not suit it."""
        raise NotImplementedError

    def lacks(self, what: str, schema: Schema) -> SpecError:
        return NothingToActOnError(
            f"{self.name} has nothing to act on in {listed(schema)}: it needs {what}. "
            "To say what a field is, use `declare` on the source, or Map(kinds=)"
        )


def type_of(message: pb.Op) -> type[Op[Any]]:
    return OPS[member_of(message).DESCRIPTOR.name]


def op_of(message: pb.Op, schema: Schema, objections: Objections) -> Op[Any]:
    return type_of(message)(member_of(message), schema, objections)


class Scene(Protocol):
    """A batch, for the few planned ops that need more of it than its sizes."""

    @property
    def columns(self) -> dict[str, Any]: ...

    def make_mosaic(self, op: Any, draws: Draws) -> None:
        """Replaces each column that ops move with one that has three other samples in it too."""


class PlannedOp(Op[_Message]):
    """It only adds transforms to a plan, so any run of these costs as few passes as one can."""

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        """Plans a whole batch at once."""
        raise NotImplementedError

    def apply(self, geometry: TransformPlan, draws: Draws, scene: Scene | None = None) -> None:
        geometry.origin = self.origin
        self.plan(geometry, draws)

    def refuse_unrelated(self, names: list[str], schema: Schema) -> None:
        for name in names:
            if schema[name].type_as(PixelType).multiple == UNRELATED:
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
            if problem := _left_behind(field):
                looks_like, remedy = problem
                text = (
                    f"the field {field.name!r} cannot follow {self.name}, as {field.dtype} of "
                    f"shape {field.shape}, though it looks like {looks_like}. {remedy}, or "
                    'declare it as "plain" to keep it as it is'
                )
                refuse(SpecError(text), field.name)
        return [name for name, field in schema.items() if field.is_moved]


class ImageOp(PlannedOp[_Message]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if not (images := of_type(schema, Rgb)):
            raise self.lacks("an image, as RGB uint8 HWC", schema)
        return images


class ColumnOp(Op[_Message]):
    """It changes whole columns that have no place in the picture, such as tokens."""

    # The word of each token that it makes.
    vocabulary: Sequence[str] = ()
    # Whether it can be given columns that are not decoded yet.
    takes_lazy_columns: ClassVar[bool] = False
    # The fields that it uses up.
    dropped: Sequence[str] = ()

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

    def convert(self, batch: BatchView, draws: Draws) -> None:
        raise NotImplementedError


def _left_behind(field: Field) -> tuple[str, str] | None:
    """If it should perhaps be moved with the picture: what it looks like, and how to say so."""
    declare = 'Say what it is with source.declare({{{!r}: "{}"}}) or Map(kinds=)'
    match field.type:
        case Class(may_follow=True):
            follows = f"To drop it with its boxes, pass follows={{{field.name!r}: ...}} to declare"
            return 'the kind "per-box"', follows
        case Ambiguous(looks_like=look) if look == CHANNELS_FIRST:
            return look, "Move its channels last and `declare` it"
        case Ambiguous(looks_like=look) if look == IMAGE_FILES:
            return look, declare.format(field.name, "image")
        case Ambiguous(looks_like=look):
            return f'the kind "{look}"', declare.format(field.name, look)
    return None


def fields_named_by(message: pb.Op) -> list[str]:
    """Empty for an op that chooses its fields by their types."""
    member = member_of(message)
    return [member.field] if hasattr(member, "field") else list(getattr(member, "fields", ()))


def limited_to(message: pb.Op, names: Collection[str]) -> pb.Op | None:
    """The op for those of the fields that it names which are among these. None if none is."""
    named = fields_named_by(message)
    if (own := [name for name in named if name in names]) == named:
        return message
    if not own:
        return None
    member_of(limited := copy.deepcopy(message)).fields[:] = own
    return limited
