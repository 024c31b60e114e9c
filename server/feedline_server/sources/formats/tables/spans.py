"""Refuses rows that state only a part of a recording, unless they go through `spans`.

Times alone do not show that: many manifests state where a clip was cut from. So the length of a
span is compared with that of its file, which a child process finds, as a decoder may crash.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Mapping

import numpy as np

from feedline.fields import Array
from feedline_server.codecs import durations
from feedline_server.system.child_process import Helper, HelperEndedError

_OF, _UNIT = (
    "(audio|video|clip|segment|seg|time|t)?",
    "(time|timestamp|frame|sample)?(s|secs?|seconds|ms)?",
)
_NAMES = {
    role: re.compile(f"{_OF}({words}){_UNIT}")
    for role, words in {
        "start": "offset|start|begin|onset",
        "end": "end|stop",
        "duration": "duration|dur",
    }.items()
}
# How many files are opened, of those that are largest for their spans.
_PROBES = 4
_HANG_SECONDS = 60.0
# NeMo's name for a start, which its manifests leave out where it is 0.
OFFSET = "offset"
# By the unit of a column of durations.
PER_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}
# An encoder's padding, in seconds.
_SLACK = 0.1


def columns_among(names: Collection[str]) -> dict[str, str]:
    """The columns that state a "start", an "end" or a "duration", by that role."""
    plain = {re.sub(r"[\W_]", "", name.lower()): name for name in names}
    found = {
        role: plain[key] for role, form in _NAMES.items() for key in plain if form.fullmatch(key)
    }
    # Beside a start or an onset, an offset is the end.
    if "offset" in plain and (other := [k for k in ("start", "onset") if k in plain]):
        return {"end": plain["offset"]} | found | {"start": plain[other[0]]}
    return found


def seconds_in(text: str) -> float:
    """Of a time such as 1:02.5. NaN if it is none."""
    with contextlib.suppress(ValueError):
        parts = reversed(text.replace(",", ".").split(":"))
        return sum(float(part) * 60.0**place for place, part in enumerate(parts))
    return np.nan


def partial_row(
    times: Mapping[str, Array],
    is_offset: bool,
    files: Array,
    sizes: Array,
    file_of: Callable[[int], object],
    kind: str,
) -> int | None:
    """A row whose span is a part of its file, if any is found.

    `times` are by role, with NaN for nulls. Rows with the same file have one number in `files`.
    `is_offset` says that a start counts from the start of the file, even if it has no end.
    """
    unknown = np.full(len(files), np.nan)
    starts = np.nan_to_num(times.get("start", unknown))
    lengths = times["end"] - starts if "end" in times else times.get("duration", unknown)
    _, firsts, groups = np.unique(files, return_index=True, return_inverse=True)
    is_part = (starts != starts[firsts[groups]]) | (is_offset & (starts > 0) & ~(lengths > 0))
    if is_part.any():
        return int(is_part.argmax())
    rows = np.flatnonzero((lengths > 0) & (sizes > 0))
    # Times that were rounded to whole seconds may be short by almost one.
    slack = _SLACK if (lengths[rows] % 1).any() else 0.999
    with contextlib.closing(Helper(durations.__name__, None)) as helper:
        for row in rows[np.argsort(lengths[rows] / sizes[rows])[:_PROBES]].tolist():
            with contextlib.suppress(HelperEndedError):
                found = helper.ask((kind, file_of(row)), _HANG_SECONDS)
                if found and _is_shorter(lengths[row], found[0], found[1], slack):
                    return int(row)
    return None


def _is_shorter(length: float, count: int, rate: float, slack: float) -> bool:
    """`count` is of the file's samples or frames."""
    seconds = count / rate
    if length <= 2 * seconds + 1:
        return length < seconds - max(slack, min(seconds / 100, 0.5))
    # Then it counts milliseconds, or samples or frames.
    shares = [length / 1000 / seconds, length / count]
    return min(shares) < 0.9 and not any(0.9 <= share <= 1.1 for share in shares)
