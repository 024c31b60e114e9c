"""Seeds the generators that users' code draws from."""

from __future__ import annotations

import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np


def self_seeding(things: list[Any], depth: int, generators: bool = False) -> Iterator[Any]:
    """Albumentations' transforms ignore the global generators. It may also find plain ones."""
    for thing in things:
        if isinstance(thing, type | types.ModuleType):
            continue
        if hasattr(type(thing), "set_random_seed") or (generators and _is_generator(thing)):
            yield thing
        elif depth and isinstance(thing, list | tuple | dict) and len(thing) <= 64:
            yield from self_seeding(
                list(thing.values() if isinstance(thing, dict) else thing), depth - 1, generators
            )
        elif depth and isinstance(members := getattr(thing, "__dict__", None), dict):
            yield from self_seeding(list(members.values()), depth - 1, generators)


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
        _seed_own(each, seed << 8 | number & 0xFF)


def _is_generator(thing: Any) -> bool:
    of_torch = getattr(sys.modules.get("torch"), "Generator", random.Random)
    return type(thing) in (random.Random, np.random.RandomState, np.random.Generator, of_torch)


def _seed_own(thing: Any, seed: int) -> None:
    if not _is_generator(thing):
        thing.set_random_seed(seed)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = type(thing.bit_generator)(seed).state
    elif isinstance(thing, np.random.RandomState):
        thing.seed([seed >> shift & 0xFFFFFFFF for shift in (0, 32, 64)])
    elif isinstance(thing, random.Random):
        thing.seed(seed)
    else:
        thing.manual_seed(for_torch(seed) % (1 << 64))


def slow_states() -> tuple[Any, ...]:
    """Of Python's and NumPy's generators, which take longer to seed than a small sample does."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest
