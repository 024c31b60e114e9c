"""Sources that choose their samples from other sources. Each has ids from 0."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.ops._base import Op, messages_of
from feedline.sources._base import Source
from feedline.spec.arguments import check_digest, check_field_names, check_target
from feedline.spec.builder import check_member, several
from feedline.spec.code import code_of
from feedline.spec.parts import (
    check_streams,
    declarations_of,
    give_conversations,
    give_text,
    sources_in,
)
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_name, check_range, member_of
from feedline.wire.stream import are_weights

__all__ = ["Balance", "Concat", "Filter", "Mix", "Prepare", "Repeat", "Select", "Split", "Take"]

# More than this travel beside the pipeline.
_MOST_IDS_IN_SPEC = 128
_MOST_PARTS = 10_000


class Derived(Source):
    def __init__(self, parts: Sequence[Source], key: str, /, **arguments: Any) -> None:
        for part in parts:
            if not isinstance(part, Source):
                remedy = "use one of feedline.sources, such as Dataset for an object of your own"
                raise SpecError(f"{part!r:.80} is not a source; {remedy}")
        self._parts = {key: parts[0] if key == "source" else parts}
        messages = [part._message for part in parts]
        if sum(each.ByteSize() for each in messages) > limits.SPEC_BYTES:
            raise SpecError(f"these sources take over a pipeline's {limits.SPEC_BYTES} bytes")
        super().__init__(**{key: messages[0] if key == "source" else messages}, **arguments)
        list(sources_in(self._message))
        check_streams(self._message)
        declarations_of(self._message)
        self._attached = {k: data for part in parts for k, data in part._attached.items()}

    def _written(self) -> dict[str, Any]:
        given = self._arguments.items()
        return {key: value for key, value in given if value is not None} | self._parts


class Select(Derived):
    """The samples with the given ids, in that order. `Source.select` makes one.

    Examples:
        >>> three = fl.sources.Select(fl.sources.ImageFolder("data/shapes"), [200, 0, 100])

    Args:
        source: The source to choose from. It must not contain a `Mix` or a `Balance`.
        ids: A list, range or array of that source's ids. An id may come more than once.
    """

    def __init__(self, source: Source, ids: Iterable[int]) -> None:
        data = (numbers := _checked_ids(ids)).tobytes()
        if len(numbers) <= _MOST_IDS_IN_SPEC:
            super().__init__([source], "source", ids=numbers.tolist())
            return
        digest = hashlib.sha256(data).hexdigest()
        super().__init__([source], "source", attached={"digest": digest, "size": len(data)})
        self._attached = {**self._attached, digest: data}

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        if attached := written.pop("attached", None):
            written["ids"] = np.frombuffer(self._attached[attached["digest"]], "<i8")
        return written

    @staticmethod
    def _check(source: pb.Select) -> None:
        check_is_steady(source.source)
        if bool(source.ids) == source.HasField("attached") or source.attached.size % 8:
            raise SpecError("it needs either ids or an attachment of them")
        check_range("an id", max(source.ids, default=0), 0, limits.SAMPLES)
        if source.HasField("attached"):
            check_digest(source.attached.digest)
            check_range("the number of ids", source.attached.size // 8, 1, _MOST_IDS)


_MOST_IDS = limits.ATTACHED_BYTES // 8


def _checked_ids(ids: Any) -> Array:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise SpecError(
            f"select takes a list of ids, not {ids!r:.60}; for the first n, use take(n)"
        )
    if isinstance(ids, range):
        check_range("the number of ids", len(ids[: _MOST_IDS + 1]), 0, _MOST_IDS)
        ids = np.arange(ids.start, ids.stop, ids.step)
    elif hasattr(ids, "asnumpy"):
        ids = ids.asnumpy()
    try:
        is_array = hasattr(ids, "__array__")
        numbers = np.asarray(ids if is_array else sorted(ids) if isinstance(ids, set) else [*ids])
    except (TypeError, ValueError) as error:
        raise SpecError(f"select takes a flat list of ids ({error})") from None
    if not numbers.size:
        raise SpecError("select was given no ids, and a source needs at least one sample")
    if numbers.dtype == bool:
        raise SpecError("select takes ids, not a mask; pass np.flatnonzero(mask)")
    if numbers.dtype.kind not in "iu" or numbers.ndim != 1:
        raise SpecError(
            f"select takes a flat list of whole numbers, not {numbers.dtype} of shape "
            f"{numbers.shape}; to choose by a name or a value, use filter"
        )
    if numbers.min() < 0 or numbers.max() > limits.SAMPLES:
        wrong = numbers.min() if numbers.min() < 0 else numbers.max()
        raise SpecError(f"select was given the id {wrong}; ids go from 0 to the size less one")
    return numbers.astype("<i8", copy=False)


class Take(Derived):
    """The first `n` samples of a source. `Source.take` makes one.

    Examples:
        >>> first = fl.sources.Take(fl.sources.ImageFolder("data/shapes"), 10)

    Args:
        source: The source to take from.
        n: How many to keep. A shorter source is kept whole.
    """

    def __init__(self, source: Source, n: int) -> None:
        super().__init__([source], "source", n=_count("take", n))

    @staticmethod
    def _check(source: pb.Take) -> None:
        check_range("n", source.n, 1, limits.SAMPLES)


class Repeat(Derived):
    """Each sample of a source, `n` times in an epoch. `Source.repeat` makes one.

    Examples:
        >>> thrice = fl.sources.Repeat(fl.sources.ImageFolder("data/shapes"), 3)

    Args:
        source: The source to repeat.
        n: How many times each sample comes. Random ops draw anew each time.
    """

    def __init__(self, source: Source, n: int) -> None:
        super().__init__([source], "source", n=_count("repeat", n))

    @staticmethod
    def _check(source: pb.Repeat) -> None:
        check_range("n", source.n, 1, limits.SAMPLES)


def _count(what: str, n: Any) -> int:
    """A float such as 1e6 will do."""
    try:
        if int(n) == n and n >= 1 and not isinstance(n, bool):
            return int(n)
    except (TypeError, ValueError, OverflowError):
        pass
    remedy = {
        "take": "for a share of the samples, use split",
        "repeat": "for no end, use loader.stream(), and for part of a pass, Mix",
    }.get(what, "it is the number of samples in an epoch")
    raise SpecError(f"{what} needs a whole number of 1 or more, not {n!r:.60}; {remedy}")


class Split(Derived):
    """One part of a random split. `Source.split` makes all the parts.

    Examples:
        >>> photos = fl.sources.ImageFolder("data/shapes")
        >>> fl.sources.Split(photos, [0.9, 0.1], part=1) == photos.split([0.9, 0.1])[1]
        True

    Args:
        source: The source to divide. It must not contain a `Mix` or a `Balance`.
        fractions: Each part's share of the samples. They must add up to 1.
        part: Which part this is, counted from 0.
        seed: Decides the split. All the parts need the same.
        by: A field whose classes each keep their share in every part.
    """

    def __init__(
        self,
        source: Source,
        fractions: Sequence[float],
        part: int,
        seed: int = 0,
        by: str | None = None,
    ) -> None:
        super().__init__(
            [source], "source", fractions=several(fractions), part=part, seed=seed, by=by
        )

    @staticmethod
    def _check(source: pb.Split) -> None:
        check_is_steady(source.source)
        fractions = list(source.fractions)
        check_range("the number of fractions", len(fractions), 0, 1000)
        if not all(0 < each <= 1 for each in fractions) or abs(sum(fractions) - 1) > 1e-6:
            raise SpecError(
                f"the fractions must each be over 0, and add up to 1, such as [0.9, 0.1], not "
                f"{fractions!r:.200}"
            )
        check_range("part", source.part, 0, len(fractions) - 1)
        if source.by:
            check_name("by", source.by)


class Filter(Derived):
    """The samples for which `function(sample)` is true. `Source.filter` makes one.

    Examples:
        >>> table = fl.sources.Table("data/formats/labels.csv", columns=["sides"])
        >>> few = fl.sources.Filter(table, lambda sample: sample["sides"] < 5, ["sides"])

    Args:
        source: The source to choose from. It must not contain a `Mix` or a `Balance`.
        function: Takes a dict of one sample's `fields`, as in `Source.filter`.
        fields: The fields that the function needs.
    """

    def __init__(
        self, source: Source, function: str | Callable[..., Any], fields: Sequence[str]
    ) -> None:
        code = code_of("filter", function, {})
        arguments = {"function": code.target, "fields": several(fields), "pickle": code.digest}
        super().__init__([source], "source", **arguments)
        self._attached = {**self._attached, **code.attached}

    @staticmethod
    def _check(source: pb.Filter) -> None:
        check_is_steady(source.source)
        check_target(source.function, source.pickle)
        check_field_names(source.fields)
        if not source.fields:
            raise SpecError('name the fields that the function needs, such as fields=["label"]')


class Prepare(Derived):
    """A source whose samples have been through ops, once. `Source.prepare` makes one.

    Examples:
        >>> texts = fl.sources.Table("data/corpus/*.jsonl", columns=["text"])
        >>> source = fl.sources.Prepare(texts, [fl.ops.Tokenize("data/corpus/tokenizer.json")])

    Args:
        source: The source to prepare.
        ops: The ops, as in `Source.prepare`.
    """

    def __init__(self, source: Source, ops: Iterable[Op]) -> None:
        self._ops = list(several(ops))
        super().__init__([source], "source", ops=messages_of(self._ops))
        self._attached = {
            **self._attached,
            **{k: v for op in self._ops for k, v in op._attached.items()},
        }
        if any(op.tokenize.field == "text" for op in self._message.prepare.ops):
            give_text(self._message.prepare.source)
        give_conversations(self._message.prepare.source, self._message.prepare.ops)

    def _written(self) -> dict[str, Any]:
        return super()._written() | {"ops": self._ops}

    @staticmethod
    def _check(source: pb.Prepare) -> None:
        check_range("the number of ops", len(source.ops), 1, limits.OPS)
        for op in source.ops:
            check_member(member := member_of(op))
            if not isinstance(member, pb.Tokenize | pb.Chat | pb.Truncate | pb.PadTo | pb.Map):
                raise SpecError(
                    "it takes Tokenize, Chat, Truncate, PadTo and Map, which need not draw and "
                    f"leave media in their files; put {member.DESCRIPTOR.name} in the pipeline's "
                    "ops"
                )


class Balance(Derived):
    """A mixture in which all of a source's classes come equally often. `Source.balance` makes one.

    Examples:
        >>> balanced = fl.sources.Balance(fl.sources.ImageFolder("data/shapes").take(120))

    Args:
        source: The source to balance, which also sets the length of an epoch. It must not contain a
            `Mix` or a `Balance`.
        by: The field that has each sample's class.
    """

    def __init__(self, source: Source, by: str = "label") -> None:
        super().__init__([source], "source", by=by)

    @staticmethod
    def _check(source: pb.Balance) -> None:
        check_is_steady(source.source)
        check_name("by", source.by)


def check_is_steady(
    source: pb.Source, remedy: str = "Split, select or filter first, and mix or balance the result"
) -> None:
    if any(each.WhichOneof("kind") in ("mix", "balance") for each in sources_in(source)):
        raise SpecError(
            "the ids of a Mix or a balance mean other samples in each epoch, so nothing can be "
            f"chosen by them. {remedy}"
        )


class Concat(Derived):
    """The samples of several sources, one source after another.

    Their labels are matched by the names of their classes.

    Examples:
        >>> folder = fl.sources.ImageFolder("data/shapes")
        >>> table = fl.sources.Table("data/formats/labels.csv", {"image": "path", "label": "label"})
        >>> both = fl.sources.Concat([folder, table.declare({"image": "image", "label": "class"})])
        >>> pipeline = fl.Pipeline(both)

    Args:
        sources: The sources to join, in order.
        fields: The fields to keep. By default all are kept, and every source must have the same.
    """

    def __init__(self, sources: Iterable[Source], *, fields: Sequence[str] | None = None) -> None:
        kept = None if fields is None else several(fields)
        super().__init__(several(sources), "sources", fields=kept)

    @staticmethod
    def _check(source: pb.Concat | pb.Mix | pb.Stream) -> None:
        check_range("the number of sources", len(source.sources), 1, _MOST_PARTS)
        check_field_names(source.fields)


class Mix(Derived):
    """A mixture of several sources, in which each has a fixed share of every epoch.

    Across epochs, all of a source's samples come once before any comes again. Labels are matched by
    the names of their classes. The added field `source` says which source a sample is from.

    An id of a mixture stands for a different sample in each epoch. So split, select or filter
    first, and mix the results. To change the weights or the sources in mid-run, use a `Stream`.

    Examples:
        >>> photos = fl.sources.ImageFolder("data/shapes")
        >>> mixture = fl.sources.Mix([photos, photos.take(10)], weights=[3, 1], size=100)

    Args:
        sources: The sources to mix.
        weights: One number for each source. Its share is its weight over the sum of the weights.
        size: The number of samples in an epoch. The default is the sum of the sources' sizes.
        fields: The fields to keep. By default all are kept, and every source must have the same.
    """

    def __init__(
        self,
        sources: Iterable[Source],
        weights: Sequence[float],
        size: int | None = None,
        *,
        fields: Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            several(sources),
            "sources",
            weights=several(weights),
            size=None if size is None else _count("size", size),
            fields=None if fields is None else several(fields),
        )

    @staticmethod
    def _check(source: pb.Mix) -> None:
        Concat._check(source)
        weights = list(source.weights)
        if len(weights) != len(source.sources):
            raise SpecError(
                f"it has {len(source.sources)} sources and {len(weights)} weights; give one weight "
                "for each source"
            )
        if not are_weights(weights):
            raise SpecError(
                f"the weights must be finite, not negative and not all 0, such as [3, 1], not "
                f"{weights!r:.200}"
            )
        if source.HasField("size"):
            check_range("size", source.size, 1, limits.SAMPLES)
