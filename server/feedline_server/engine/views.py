"""What Views makes of a pipeline's fields: a copy for each view of all that ops move."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace

from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.types.base import List, Schema, listed, of_type, schema_of
from feedline_server.types.spatial import normalization_of, spatial_fields

# For each field that is moved, its name in one view.
Names = Mapping[str, str]


def names_in_views(op: pb.Views, schema: Schema) -> dict[str, Names]:
    """The first spatial field takes the view's name, and any other is called `view_field`."""
    if not (spatial := spatial_fields(schema)):
        raise SpecError(f"Views needs an image, a raster or a mask, not {listed(schema)}")
    if lists := [name for name in of_type(schema, List) if schema[name].item.is_moved]:
        raise SpecError(f"Views cannot act on the list {lists[0]!r}; leave it out of the source")
    moved = [name for name, field in schema.items() if field.is_moved]
    if normalized := [name for name in moved if normalization_of(schema[name])]:
        raise SpecError(f"Normalize must come inside or after Views, for {normalized[0]!r}")
    taken, views = set(schema) - set(moved), dict[str, Names]()
    for view in op.views:
        views[view.name] = {n: view.name if n == spatial[0] else f"{view.name}_{n}" for n in moved}
        if clashes := taken.intersection(views[view.name].values()):
            raise SpecError(
                f"the view {view.name!r} would make {min(clashes)!r}, which is already the name of "
                "a field; give the view another name"
            )
        taken.update(views[view.name].values())
    return views


def renamed(schema: Schema, names: Names) -> Schema:
    """The view's fields, as they are delivered."""
    fields = (replace(schema[old], name=new) for old, new in names.items())
    return schema_of(f.with_type(follows=names.get(f.follows)) if f.follows else f for f in fields)


def for_view(op: pb.Op, names: Names, every: Collection[str]) -> pb.Op | None:
    """A Normalize that names views' fields applies to those alone. `every` is all views' names."""
    if not op.normalize.fields:
        return op
    old, own = {new: name for name, new in names.items()}, copy.deepcopy(op)
    own.normalize.fields[:] = {
        old.get(name, name): None
        for name in op.normalize.fields
        if name in old or name not in every
    }
    return own if own.normalize.fields else None
