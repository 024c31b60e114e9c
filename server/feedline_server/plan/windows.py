"""One span of time for all of a sample's sounds, or all of its clips."""

from __future__ import annotations

from feedline.fields import Array
from feedline_server.plan.draws import below


def window_starts(spare: Array, uniform: Array | None) -> Array:
    """`spare` is how much is left out, by field and sample. With no draws it takes the middle.

    The window lies within the shortest field, so the fields stay aligned from their starts.
    """
    least = spare.min(axis=0).clip(0)
    starts: Array = least // 2 if uniform is None else below(uniform, least + 1)
    return starts
