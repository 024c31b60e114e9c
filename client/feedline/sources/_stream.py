"""The source that has no epochs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.sources._base import Source
from feedline.sources._choices import Concat, Derived
from feedline.spec.builder import several
from feedline.spec.parts import LANES, ONLY_PART
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_name, check_range
from feedline.wire.stream import are_weights

__all__ = ["Stream"]

_Weights = Mapping[str, float]
_SCHEDULE = (
    'a list of (first sample, dict), such as [(0, {"web": 1}), (10**6, {"web": 3, "code": 1})]'
)


class Stream(Derived):
    """An endless mixture of named parts, whose weights and parts may change in mid-run.

    A part is used up before any of it comes again, and is shuffled anew for each pass. The global
    batches are the same on any number of ranks. A `for` loop over its Loader has no end, and goes
    on after a `break`.

    Examples:
        >>> photos = fl.sources.ImageFolder("data/shapes")
        >>> parts = {"all": photos, "few": photos.take(10)}
        >>> stream = fl.sources.Stream(parts, weights={"all": 3, "few": 1})
        >>> with fl.Loader(fl.Pipeline(stream), 8) as loader:
        ...     batch = next(iter(loader))
        ...     loader.stats()["parts"]["few"]["samples"]
        2

    Args:
        parts: A dict from names to sources, or one source.
        weights: A dict by name, or a schedule: a list of `(first sample, dict)` that begins at 0.
            A part's share of the samples is its weight over their sum. A stage may leave out a part
            that it does not use. By default all the parts weigh the same.
        fields: The fields to keep. By default all are kept, and every part must have the same.
        lanes: Into how many lanes a part that is read by blocks is dealt. A rank fetches least if
            the number of ranks divides it. A part keeps the number that it began with.
    """

    def __init__(
        self,
        parts: Mapping[str, Source] | Source,
        weights: _Weights | Sequence[tuple[int, _Weights]] | None = None,
        *,
        fields: Sequence[str] | None = None,
        lanes: int = LANES,
    ) -> None:
        named = {ONLY_PART: parts} if isinstance(parts, Source) else parts
        if not isinstance(named, Mapping):
            raise SpecError(
                f'a Stream takes a dict from names to sources, such as {{"web": source}}, not '
                f"{parts!r:.80}"
            )
        for name in named:
            check_name("the name of a Stream's part", name)
        names = sorted(named)
        super().__init__(
            [named[name] for name in names],
            "sources",
            names=names,
            stages=_stages_of(dict.fromkeys(names, 1) if weights is None else weights, names),
            fields=None if fields is None else several(fields),
            lanes=lanes,
        )

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        names = written.pop("names")
        stages = [
            [each.first, dict(zip(names, each.weights, strict=True))]
            for each in written.pop("stages")
        ]
        parts = dict(zip(names, written.pop("sources"), strict=True))
        return {"parts": parts, "weights": stages if stages[1:] else stages[0][1]} | written

    @staticmethod
    def _check(source: pb.Stream) -> None:
        Concat._check(source)
        check_range("lanes", source.lanes, 1, limits.WORLD_SIZE)
        for name in source.names:
            check_name("the name of a part", name)
        if len(set(source.names)) != len(source.names) or len(source.names) != len(source.sources):
            raise SpecError("each of its sources needs a name of its own")
        firsts = [each.first for each in source.stages]
        if firsts[:1] != [0] or any(a >= b for a, b in itertools.pairwise(firsts)):
            raise SpecError(
                f"its stages must begin at sample 0, and ascend, not at {firsts!r:.200}"
            )
        check_range("a stage's first sample", firsts[-1], 0, limits.SAMPLES)
        for stage in source.stages:
            if len(stage.weights) != len(source.names) or not are_weights(stage.weights):
                shown = dict(zip(source.names, stage.weights, strict=False))
                raise SpecError(
                    f"the weights must be finite, not negative and not all 0, not {shown!r:.200}"
                )


def _stages_of(weights: Any, names: Sequence[str]) -> list[pb.Stream.Stage]:
    wrong = SpecError(
        f"a Stream's weights are a dict by name, or {_SCHEDULE}; not {weights!r:.200}"
    )
    schedule: Iterable[Any] = [(0, weights)] if isinstance(weights, Mapping) else weights
    stages, weighed = [], set[str]()
    try:
        for first, own in schedule:
            if int(first) != first or not isinstance(own, Mapping):  # A float such as 1e9 will do.
                raise ValueError
            weighed.update(own)
            given = [own.get(name, 0) for name in names]
            stages.append(pb.Stream.Stage(first=int(first), weights=given))
    except (OverflowError, TypeError, ValueError):
        raise wrong from None
    if unknown := weighed.difference(names):
        raise SpecError(
            f"the weights name {min(map(repr, unknown)):.80}, but the Stream's parts are "
            f"{', '.join(names):.300}"
        )
    if missing := set(names) - weighed:
        raise SpecError(f"the part {min(missing)!r} has no weight; give it one, or leave it out")
    return stages
