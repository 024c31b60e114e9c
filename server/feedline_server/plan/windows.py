"""One span of time for all of a sample's sounds, or all of its clips."""

from __future__ import annotations

from feedline.fields import Array
from feedline_server.plan.draws import below

# A reverberant tail or a codec's padding makes less of a difference than this.
_LEAST_SHARE = 0.9


def window_starts(spare: Array, uniform: Array | None) -> Array:
    """`spare` is how much is left out, by field and sample. With no draws it takes the middle.

    The window lies within the shortest field, so the fields stay aligned from their starts.
    """
    least = spare.min(axis=0).clip(0)
    starts: Array = least // 2 if uniform is None else below(uniform, least + 1)
    return starts


def are_uneven(durations: Array) -> Array:
    """Which samples have fields so unequal that they may not be of one recording."""
    uneven: Array = durations.min(axis=0) < _LEAST_SHARE * durations.max(axis=0)
    return uneven
