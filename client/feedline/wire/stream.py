"""The plan of a stream: its parts, and the stages that say how many samples each has given.

A stage deals its positions down a binary tree, whose leaves are the parts. Each node rounds the
share of its right half to the nearest whole number, so a part is off by half a sample for each
level. Node n has the halves 2n and 2n + 1, and with k parts, part i is node k + i.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import bisect
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from feedline.errors import SpecError
from feedline.wire import limits

# Ratios and phases are whole numbers of this many binary places.
PLACES = 56
_ONE = 1 << PLACES
# Under a budget, an id has its place in its group in this many bits, below the position.
GROUP_BITS = 20
# So a stream then has this many positions.
GROUPS = 1 << 62 - GROUP_BITS


class Part(NamedTuple):
    name: str
    # It keys the part's shuffles, and stays when the part is renamed.
    key: int
    fingerprint: str
    # The samples of a pass, or 0 if it is packed online.
    size: int
    lanes: int = 0
    lengths_digest: int = 0
    tokens_per_sample: float = 0
    is_dropped: bool = False


class Stage(NamedTuple):
    # The position from which it holds.
    first: int
    # Of the parts that the stream had by then.
    weights: tuple[float, ...]
    # Whether it was made in mid-run. Otherwise it makes up for the rounding of the one before.
    is_change: bool = False
    # Under a budget, a position is a group of samples. Then it has each part's groups in a pass,
    # and about how many samples came before it.
    budget: float = 0
    groups: tuple[int, ...] = ()
    samples: int = 0

    @property
    def first_sample(self) -> int:
        return self.samples if self.budget else self.first


class Tree(NamedTuple):
    """Of a node's first n positions, its right half has `(phase + n * ratio) >> PLACES`."""

    ratios: list[int]
    phases: list[int]
    # Of each part, before the stage.
    counts: list[int]

    def counts_after(self, positions: int) -> list[int]:
        leaves = len(self.ratios)
        dealt = [0, positions, *[0] * (2 * leaves - 2)]
        for node in range(1, leaves):
            right = self._on_right(node, dealt[node])
            dealt[2 * node], dealt[2 * node + 1] = dealt[node] - right, right
        return [before + own for before, own in zip(self.counts, dealt[leaves:], strict=True)]

    def count_after(self, part: int, positions: int) -> int:
        if part >= len(self.ratios):
            return 0
        leaf = len(self.ratios) + part
        for level in reversed(range(leaf.bit_length() - 1)):
            right = self._on_right(leaf >> level + 1, positions)
            positions = right if leaf >> level & 1 else positions - right
        return self.counts[part] + positions

    def _on_right(self, node: int, count: int) -> int:
        return min(max(self.phases[node] + count * self.ratios[node] >> PLACES, 0), count)


@dataclass(frozen=True)
class Plan:
    # Parts are only ever appended, so a stage's weights keep their places.
    parts: tuple[Part, ...]
    stages: tuple[Stage, ...]
    # How many classes its labels have, and a digest of their names.
    classes: tuple[int, str] = (0, "")

    @staticmethod
    @functools.lru_cache(16)
    def of(text: str) -> Plan:
        """From what `text` gave."""
        _check_size(text)
        try:
            written = json.loads(text)
            stages = (
                Stage(**each | {key: tuple(each.get(key, ())) for key in ("weights", "groups")})
                for each in written["stages"]
            )
            count, names = written.get("classes", (0, ""))
            parts = tuple(Part(**each) for each in written["parts"])
            if (plan := Plan(parts, tuple(stages), (count, names)))._is_sound():
                return plan
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            pass
        raise SpecError("the stream's plan is damaged")

    @functools.cached_property
    def text(self) -> str:
        written = {"parts": list(map(_plain, self.parts)), "stages": list(map(_plain, self.stages))}
        more = {"classes": self.classes} if self.classes[0] else {}
        _check_size(text := json.dumps(written | more, separators=(",", ":"), sort_keys=True))
        return text

    @functools.cached_property
    def trees(self) -> list[Tree]:
        """Of each stage."""
        trees, counts, errors = [], list[int](), list[float]()
        stops = [*(stage.first for stage in self.stages[1:]), self.stages[-1].first]
        for stage, stop in zip(self.stages, stops, strict=True):
            shares, length = self.shares_of(stage), stop - stage.first
            errors = [] if stage.is_change else errors
            counts += [0] * (len(shares) - len(counts))
            errors += [0.0] * (len(shares) - len(errors))
            trees.append(tree := _tree_of(shares, errors, counts))
            counts, total = tree.counts_after(length), sum(shares)
            for part, share in enumerate(shares):
                errors[part] += (
                    (counts[part] - tree.counts[part]) * total - length * share
                ) / total
        return trees

    def stage_at(self, position: int) -> int:
        return bisect.bisect_right(self.stages, position, key=lambda stage: stage.first) - 1

    def count_at(self, part: int, position: int) -> int:
        """How many of the positions before this one are the part's."""
        number = self.stage_at(position)
        return self.trees[number].count_after(part, position - self.stages[number].first)

    def shares_of(self, stage: Stage) -> list[int]:
        """Of the positions, in proportion. A part whose groups are small needs more of them."""
        shares = list(map(Fraction, stage.weights))
        for part, groups in enumerate(stage.groups):
            shares[part] *= Fraction(groups, self.parts[part].size)
        unit = sum(shares) / (1 << 64)
        return [math.ceil(each / unit) for each in shares]

    def positions_per_sample(self, stage: Stage) -> Fraction:
        if not stage.budget:
            return Fraction(1)
        weights = list(map(Fraction, stage.weights))
        each = zip(weights, stage.groups, self.parts, strict=False)
        return sum(w * groups / part.size for w, groups, part in each) / sum(weights, Fraction())

    def _is_sound(self) -> bool:
        def are_counts(*numbers: object) -> bool:
            return all(isinstance(each, int) and 0 <= each < 1 << 62 for each in numbers)

        firsts = [stage.first for stage in self.stages]
        widths = [*(len(stage.weights) for stage in self.stages), len(self.parts)]
        has_budget = bool(self.stages[0].budget)
        return (
            firsts[0] == 0
            and firsts == sorted(firsts)
            and widths == sorted(widths)
            and are_counts(*firsts, self.classes[0])
            and firsts[-1] <= limits.SAMPLES
            and all(
                are_counts(part.key, part.size - has_budget, part.lengths_digest, part.lanes)
                and part.lanes <= limits.WORLD_SIZE
                and 0 <= part.tokens_per_sample < math.inf
                and isinstance(part.name + part.fingerprint, str)
                for part in self.parts
            )
            and all(
                are_weights(stage.weights)
                and are_counts(stage.samples, *stage.groups)
                and 0 <= stage.budget <= limits.BUDGET
                and bool(stage.budget) == has_budget
                and len(stage.groups) == len(stage.weights) * has_budget
                and all(n or not w for n, w in zip(stage.groups, stage.weights, strict=False))
                for stage in self.stages
            )
        )


def are_weights(weights: Sequence[float]) -> bool:
    return all(0 <= each < math.inf for each in weights) and any(weights)


def _tree_of(shares: list[int], errors: list[float], counts: list[int]) -> Tree:
    """`errors` has how far each part's count is above its share so far."""
    leaves = len(shares)
    totals, excess = [0] * leaves + shares, [0.0] * leaves + errors
    ratios, phases = [0] * leaves, [0] * leaves
    for node in range(leaves - 1, 0, -1):
        left, right = totals[2 * node : 2 * node + 2]
        totals[node], excess[node] = left + right, excess[2 * node] + excess[2 * node + 1]
        if not (left and right):  # A half with no weight gets nothing, whatever it is owed.
            ratios[node] = _ONE * bool(right)
            continue
        ratios[node] = min(max((right << PLACES) // totals[node], 1), _ONE - 1)
        phase = 0.5 - excess[2 * node + 1] + right / totals[node] * excess[node]
        phases[node] = int(min(max(phase, -32), 32) * _ONE)
    return Tree(ratios, phases, list(counts))


def _plain(value: Part | Stage) -> dict[str, Any]:
    items = value._asdict().items()
    return {name: each for name, each in items if each or name not in value._field_defaults}


def _check_size(text: str) -> None:
    if len(text) > limits.PLAN_BYTES:
        raise SpecError(
            f"the stream's parts and stages take {len(text)} bytes, and the limit is "
            f"{limits.PLAN_BYTES}; use fewer stages, or Concat the parts that share a weight"
        )


class Bookmark(NamedTuple):
    """Where a window of an online part begins, and how many tokens it has."""

    row: int
    passes: int
    # Its group of blocks, and its first slice of each block.
    group: int
    slice: int
    # Its first tokens, which end a row of the window before.
    skip: int
    tokens: int
    # About how many rows a pass has.
    pass_rows: int

    @classmethod
    def of(cls, written: Any) -> Bookmark:
        mark = cls._make(written)
        if not all(isinstance(n, int) and 0 <= n < 1 << 62 for n in mark) or not mark.pass_rows:
            raise ValueError("a bookmark is not whole numbers")
        return mark
