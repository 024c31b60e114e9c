"""What decides the next ids of a user's sampler, in a form that a checkpoint can hold."""

from __future__ import annotations

import base64
import copy
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.wire import limits

# By the name of each part, such as "sampler.generator".
States = dict[str, Any]
# Samplers within samplers.
_DEPTH = 4
# The name of the sampler's own `state_dict`.
OWN = "state_dict"


class _Part(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    is_generator: bool = True


class SamplerState:
    """Its parts are its generators, the global ones, its numbers, and its own `state_dict`.

    Only those that have changed are saved. So another rank's number is never taken over, and
    neither is a global generator that only the trainer draws from. A list that began empty is a
    part too, since a sampler may carry ids over to its next epoch in it.
    """

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._lists = {
            f"{number}.{name}"
            for number, each in enumerate(nested(sampler))
            for name, value in getattr(each, "__dict__", {}).items()
            if type(value) is list and not value
        }
        self._numbers = {n: p.get() for n, p in self._parts() if not p.is_generator and n != OWN}
        # The generators that it has drawn from.
        self.used: set[str] = set()

    @property
    def has_own(self) -> bool:
        return any(map(_is_stateful, nested(self._sampler)))

    def whole(self) -> States:
        return {name: part.get() for name, part in self._parts()}

    def changed(self, states: States) -> States:
        """Those of `whole`'s that are worth saving."""
        generators = {name for name, part in self._parts() if part.is_generator}
        return {
            name: each
            for name, each in states.items()
            if name in self.used
            or name == OWN
            or (name not in generators and self._numbers.get(name) != each)
        }

    def watching(self, work: Callable[[], Any]) -> Any:
        """Notes the generators that `work` draws from."""
        before = [(name, part, part.get()) for name, part in self._parts() if part.is_generator]
        result = work()
        self.used.update(name for name, part, state in before if part.get() != state)
        return result

    def generators_in(self, states: Mapping[str, Any]) -> set[str]:
        return {name for name, part in self._parts() if part.is_generator and name in states}

    def without_lists(self, states: Mapping[str, Any]) -> States:
        """For another rank, whose ids they would not be."""
        return {name: each for name, each in states.items() if name not in self._lists}

    def restore(self, states: Mapping[str, Any], with_own: bool = True) -> None:
        """A number that `states` lacks had not changed, so it gets its first value again."""
        states = self._numbers | dict(states)
        for name, part in self._parts():
            if name in states and (with_own or name != OWN):
                part.set(states[name])

    def _parts(self) -> Iterator[tuple[str, _Part]]:
        yield "random", _of_python(random)
        yield "numpy.random", _of_numpy(partial(np.random.get_state, False), np.random.set_state)
        if torch := sys.modules.get("torch"):
            yield "torch", _of_torch(torch.default_generator)
        for number, sampler in enumerate(samplers := list(nested(self._sampler))):
            for name, value in list(getattr(sampler, "__dict__", {}).items()):
                if isinstance(value, int | float) and not isinstance(value, bool):
                    part = partial(_number_in, sampler, name), partial(setattr, sampler, name)
                    yield f"{number}.{name}", _Part(*part, is_generator=False)
                elif f"{number}.{name}" in self._lists and _are_ids(value):
                    yield f"{number}.{name}", _of_ids(sampler, name)
                elif found := _of_generator(value):
                    yield f"{number}.{name}", found
        # It comes last, so that what it loads stands.
        if (owner := next(filter(_is_stateful, samplers), None)) is not None:
            get, put = owner.state_dict, owner.load_state_dict
            yield OWN, _Part(lambda: copy.deepcopy(get()), lambda s: put(copy.deepcopy(s)), False)


def nested(sampler: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """A sampler, and those that it is made of."""
    yield sampler
    for name, value in list(getattr(sampler, "__dict__", {}).items()) if depth else ():
        if "sampler" in name.lower():
            is_several = name.endswith("s") and isinstance(value, list | tuple)
            for each in value if is_several else [value]:
                yield from nested(each, depth - 1)


def _is_stateful(sampler: Any) -> bool:
    return hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")


def _number_in(sampler: Any, name: str) -> float:
    value = getattr(sampler, name)
    return int(value) if isinstance(value, int) else float(value)


def _are_ids(value: Any) -> bool:
    is_short = type(value) is list and len(value) <= limits.LISTED_IDS
    return is_short and all(issubclass(kind, int | np.integer) for kind in set(map(type, value)))


def _of_ids(sampler: Any, name: str) -> _Part:
    def put(ids: list[int]) -> None:
        if getattr(sampler, name) != ids:  # An iteration in progress may refer to the list.
            setattr(sampler, name, list(ids))

    return _Part(lambda: list(map(int, getattr(sampler, name))), put, is_generator=False)


def _of_generator(value: Any) -> _Part | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        return _of_torch(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _of_python(value)
    if isinstance(value, np.random.RandomState):
        return _of_numpy(partial(value.get_state, False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _of_numpy(lambda: bits.state, partial(setattr, bits, "state"))
    return None


def _of_python(generator: Any) -> _Part:
    def get() -> list[Any]:
        version, words, gauss = generator.getstate()
        return [version, list(words), gauss]

    return _Part(get, lambda state: generator.setstate((state[0], tuple(state[1]), state[2])))


def _of_numpy(get: Callable[[], Any], put: Callable[[Any], object]) -> _Part:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return value.tolist() if isinstance(value, np.ndarray) else value

    return _Part(lambda: plain(get()), put)


def _of_torch(generator: Any) -> _Part:
    def put(text: str) -> None:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))

    return _Part(lambda: base64.b64encode(generator.get_state().numpy()).decode(), put)
