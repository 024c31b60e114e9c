"""Makes a stream's plan, carries a checkpoint's plan on under a new one, and sums up its parts."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.errors import StateError
from feedline.v1 import pipeline_pb2
from feedline.v1.coordinator_pb2 import JobSpec
from feedline.v1.worker_pb2 import Description, StreamPart
from feedline.wire import limits
from feedline.wire.stream import Bookmark, Part, Plan, Stage

_MOST_NAMED = 5


def reads_by_blocks(spec: JobSpec, data: Description | StreamPart) -> bool:
    is_default = spec.shuffle and not spec.shuffle_block and not spec.batch_budget
    return data.has_blocks and (spec.by_blocks or (is_default and data.prefers_blocks))


def labels_of(data: Description) -> Sequence[str]:
    """The names that its numbers stand for, which parts that come or go must not renumber."""
    return data.classes or next((each.names for each in data.numberings if each.names), ())


def first_plan(spec: JobSpec, data: Description) -> Plan:
    """Of a stream that begins now."""
    stream: pipeline_pb2.Stream = spec.pipeline.source.stream
    parts = tuple(
        Part(
            each.name,
            int(_digest(each.name), 16),
            each.fingerprint,
            each.size,
            stream.lanes * reads_by_blocks(spec, each),
            each.lengths_digest,
            each.tokens_per_sample,
        )
        for each in data.parts
    )
    budget = spec.batch_budget
    groups = tuple(each.groups for each in data.parts) if budget else ()
    first, *later = (
        Stage(each.first, tuple(each.weights), False, budget, groups, each.first * bool(budget))
        for each in stream.stages
    )
    return _followed_by(Plan(parts, (first,), _classes_of(labels_of(data))), later)


def continued(
    saved: Plan, wanted: Plan, position: int, allow_changes: bool, classes: Sequence[str]
) -> Plan:
    """The plan that is `saved` before the position, and `wanted` from there on."""
    parts, places, changes = _matched(saved.parts, wanted.parts)
    if _classes_of(classes[: saved.classes[0]]) != saved.classes:
        raise StateError(
            "this state's labels stand for other classes than the Stream's do now. Give every part "
            "the same classes=: the earlier ones in their order, and then any new ones"
        )
    if bool(saved.stages[0].budget) != bool(wanted.stages[0].budget):
        had = "a batch_budget" if saved.stages[0].budget else "a batch size"
        raise StateError(f"this state is from a Stream that had {had}, so give this Loader one too")
    past = saved.stages[: saved.stage_at(position) + 1]
    sample = past[-1].first_sample + math.floor(
        (position - past[-1].first) / saved.positions_per_sample(past[-1])
    )
    stages = [_among(stage, places, len(parts)) for stage in wanted.stages]
    begun = sum(_position_of(saved, past, each.first_sample) <= position for each in stages)
    now, later, planned = stages[begun - 1], stages[begun:], saved.stages[len(past) :]
    is_reweighed = not _weigh_alike(now, past[-1])
    is_replanned = len(later) != len(planned) or not all(
        new.first_sample == old.first_sample and _weigh_alike(new, old)
        for new, old in zip(later, planned, strict=True)
    )
    if is_reweighed and not changes:
        changes.append(f"the weights were {_shown(past[-1], parts)}, and are {_shown(now, parts)}")
    changes += ["the later stages of the weights differ"] * is_replanned
    if changes and not allow_changes:
        raise StateError(
            f"the Stream has changed since this state was saved: {'; '.join(changes[:_MOST_NAMED])}"
            ". If that is meant, load it with allow_changes=True, and each part goes on from its "
            "own count"
        )
    if is_reweighed or now.budget != past[-1].budget:
        change = now._replace(first=position, is_change=True, samples=sample * bool(now.budget))
        past = (*(each for each in past if each.first < position), change)
    elif not is_replanned:
        return Plan(parts, saved.stages, wanted.classes)
    return _followed_by(Plan(parts, past, wanted.classes), later)


def usage(
    plan: Plan, position: int, bookmarks: Mapping[str, Sequence[Bookmark]]
) -> dict[str, dict[str, Any]]:
    """What all the ranks have had of each part. Under a budget it goes by the groups' mean size."""
    found = {}
    for number, part in enumerate(plan.parts):
        samples, marks = _samples_at(plan, number, position), bookmarks.get(str(part.key))
        size = marks[-1].pass_rows if marks else part.size
        found[part.name] = {
            "samples": samples,
            "tokens": round(samples * part.tokens_per_sample) if part.tokens_per_sample else None,
            "passes": samples / size if size else 0.0,
        }
    return found


def _samples_at(plan: Plan, part: int, position: int) -> int:
    if not plan.stages[0].budget:
        return plan.count_at(part, position)
    stages = plan.stages[: plan.stage_at(position) + 1]
    counts = [plan.count_at(part, each) for each in (*(s.first for s in stages), position)]
    taken = zip(stages, itertools.pairwise(counts), strict=True)
    passes = sum((high - low) / stage.groups[part] for stage, (low, high) in taken if high > low)
    return round(passes * plan.parts[part].size)


def _matched(
    saved: Sequence[Part], wanted: Sequence[Part]
) -> tuple[tuple[Part, ...], list[int], list[str]]:
    """All the parts that the stream has had, the place of each wanted one, and the changes."""
    parts = [each._replace(is_dropped=True) for each in saved]
    by_name = {each.name: place for place, each in enumerate(saved)}
    names, keys = {each.name for each in wanted}, {each.key for each in saved}
    # The same data under a new name must not begin again.
    unnamed = {each.fingerprint: n for n, each in enumerate(saved) if each.name not in names}
    places, changes = [], []
    for part in wanted:
        if (place := by_name.get(part.name)) is None:
            place = unnamed.pop(part.fingerprint, None)
        if place is None:
            key = next(each for each in itertools.count(part.key) if each not in keys)
            places.append(len(parts))
            parts.append(part._replace(key=key))
            keys.add(key)
            changes.append(f"the part {part.name!r} is new")
            continue
        _check_same(old := saved[place], part)
        places.append(place)
        parts[place] = old._replace(name=part.name, is_dropped=False)
        changes += [f"the part {old.name!r} is now called {part.name!r}"] * (old.name != part.name)
        changes += [f"the part {part.name!r} is back"] * old.is_dropped
    pairs = zip(saved, parts, strict=False)
    gone = [old.name for old, new in pairs if new.is_dropped and not old.is_dropped]
    return tuple(parts), places, [*changes, *(f"the part {name!r} is gone" for name in gone)]


def _check_same(old: Part, new: Part) -> None:
    if (old.fingerprint, old.size) != (new.fingerprint, new.size):
        raise StateError(
            f"the part {new.name!r} has other data than when this state was saved: its files, its "
            "tokenizer or its arguments have changed, so its samples would be lost or repeated. "
            "Restore it as it was, and add the new files as a new part, with allow_changes=True"
        )
    if old.lengths_digest != new.lengths_digest and old.lengths_digest and new.lengths_digest:
        raise StateError(
            f"the part {new.name!r} was grouped by other lengths than it has now: bucket_by, the "
            "tokenizer or an op such as Truncate has changed. Load the state with the earlier ones"
        )


def _among(stage: Stage, places: Sequence[int], count: int) -> Stage:
    def spread(values: Sequence[Any]) -> tuple[Any, ...]:
        by_place = dict(zip(places, values, strict=False))
        return tuple(by_place.get(place, 0) for place in range(count if values else 0))

    return stage._replace(weights=spread(stage.weights), groups=spread(stage.groups))


def _followed_by(plan: Plan, later: Sequence[Stage]) -> Plan:
    stages = list(plan.stages)
    for stage in later:
        stages.append(stage._replace(first=_position_of(plan, stages, stage.first_sample)))
    return Plan(plan.parts, tuple(stages), plan.classes)


def _position_of(plan: Plan, stages: Sequence[Stage], sample: int) -> int:
    last = next(each for each in reversed(stages) if each.first_sample <= sample)
    position = last.first + (sample - last.first_sample) * plan.positions_per_sample(last)
    return min(math.ceil(position), limits.SAMPLES)


def _weigh_alike(one: Stage, other: Stage) -> bool:
    pairs = itertools.zip_longest(_normalized(one), _normalized(other), fillvalue=0.0)
    return all(math.isclose(*pair) for pair in pairs)


def _normalized(stage: Stage) -> list[float]:
    total = sum(stage.weights)
    return [each / total for each in stage.weights]


def _shown(stage: Stage, parts: Sequence[Part]) -> str:
    weights = zip(parts, _normalized(stage), strict=False)
    return f"{ ({part.name: round(each, 6) for part, each in weights})!r:.300}"


def _classes_of(names: Sequence[str]) -> tuple[int, str]:
    return (len(names), _digest(json.dumps(list(names)))) if names else (0, "")


def _digest(text: str) -> str:
    """As a number, it fits JSON."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
