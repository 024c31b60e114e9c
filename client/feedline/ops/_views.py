"""Several views of one image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.ops._nesting import check_nested, inner_messages
from feedline.ops._transforms import with_transforms_converted
from feedline.spec.arguments import check_field_names
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range

__all__ = ["Views"]


class Views(Op):
    """Makes several views of each image from one decode, and puts them in place of `image`.

    Ops before it are shared by the views, and `Normalize` cannot be among them. Ops after it apply
    to each view, with random draws of its own. `Map` and another `Views` cannot follow it.

    Each view also gets its own copy of every other field that ops move. For example, the view
    `small` has `small_boxes`.

    Examples:
        >>> views = {"large": [fl.ops.RandomResizedCrop(64)], "small": [fl.ops.CenterCrop(32)]}
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Views(views)])
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     sorted(next(iter(loader)))
        ['label', 'large', 'small']

    Args:
        views: A dict from each view's name to its ops. They cannot include `Map`, `Views`, or the
            ops on tokens or sound.
    """

    def __init__(self, views: Mapping[str, Sequence[Op]]) -> None:
        if not isinstance(views, Mapping):
            raise SpecError("Views takes a dict from each view's name to its ops")
        self._views = {name: several(with_transforms_converted(ops)) for name, ops in views.items()}
        named = [{"name": name, "ops": inner_messages(ops)} for name, ops in self._views.items()]
        super().__init__(views=named)

    def _written(self) -> dict[str, Any]:
        return {"views": self._views}

    @staticmethod
    def _check(op: pb.Views) -> None:
        check_range("the number of views", len(op.views), 1, limits.OPS)
        check_field_names([view.name for view in op.views])
        for view in op.views:
            check_nested(view.ops)
