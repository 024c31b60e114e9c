"""Seeds the generators that users' code draws from."""

from __future__ import annotations

import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np


def self_seeding(things: list[Any], depth: int) -> Iterator[Any]:
    """Albumentations' transforms ignore the global generators."""
    for thing in things:
        if isinstance(thing, type | types.ModuleType):
            continue
        if hasattr(type(thing), "set_random_seed"):
            yield thing
        elif depth and isinstance(thing, list | tuple | dict) and len(thing) <= 64:
            yield from self_seeding(
                list(thing.values() if isinstance(thing, dict) else thing), depth - 1
            )
        elif depth and isinstance(members := getattr(thing, "__dict__", None), dict):
            yield from self_seeding(list(members.values()), depth - 1)


def for_torch(seed: int) -> int:
    return seed ^ seed >> 32


def seed_all(seed: int, own: list[Any]) -> None:
    # Each gets other bits, or Python's and NumPy's would draw the same numbers.
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch(seed))
    if mxnet := sys.modules.get("mxnet"):
        mxnet.random.seed(seed >> 33)
    for number, each in enumerate(own, 1):
        each.set_random_seed(seed << 8 | number & 0xFF)


def slow_states() -> tuple[Any, ...]:
    """Of Python's and NumPy's generators, which take longer to seed than a small sample does."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest
