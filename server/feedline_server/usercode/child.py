"""A process that runs users' data sets and functions, one sample at a time.

Pickles pass only between it and the worker that started it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import json
import os
import random
import sys
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

import numpy as np

from feedline.errors import AccessError, FeedlineError, SpecError, UnavailableError
from feedline.wire.child import LOADING_USERS_CODE
from feedline_server.system.child_process import parent_connection
from feedline_server.usercode.policy import Call, Policy
from feedline_server.usercode.values import fields_of

_IDLE_SECONDS = 60.0
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)


@contextlib.contextmanager
def _ending_copies() -> Iterator[None]:
    """Goes around users' code. A fork that came back from it would answer the worker too."""
    original, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == original:
            raise
        if isinstance(error, SystemExit):
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
        else:
            status = 1
            traceback.print_exc()
    finally:
        if os.getpid() != original:
            os._exit(status)


def _module(name: str, policy: Policy) -> Any:
    if name != "__main__":
        return importlib.import_module(name)
    if not policy.script:
        raise SpecError("code typed into a notebook or prompt is out of reach; put it in a module")
    return _script(policy.script)


@functools.cache
def _script(path: str) -> types.ModuleType:
    # Under another name, so that `if __name__ == "__main__"` keeps the training from starting.
    module = sys.modules["__trainer__"] = types.ModuleType("__trainer__")
    module.__file__ = path
    SourceFileLoader("__trainer__", path).exec_module(module)
    return module


def _load(call: Call, policy: Policy) -> tuple[Any, list[Any]]:
    """The function or data set, and the objects near it that keep generators of their own."""
    return (_function if call.arguments is None else _data_set)(call, policy)


def _load_afresh(call: Call, policy: Policy) -> tuple[Any, list[Any]]:
    name, _, attribute = call.target.partition(":")
    try:
        with _ending_copies():
            _seed(0, [])
            module = _module(name, policy)
            found = getattr(module, attribute)
            if not policy.allows(home := getattr(found, "__module__", None) or ""):
                raise AccessError(
                    f"{call.target} comes from {home}, which --allow-module does not name"
                )
            if call.arguments is not None:
                _seed(0, [])  # So that a random split is the same in every process.
                found = found(**json.loads(call.arguments))
                len(found)
    except FeedlineError:
        raise
    except (Exception, SystemExit):
        raise SpecError(f"cannot load {call.target}:\n{traceback.format_exc()}") from None
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    own = [each for key, each in vars(module).items() if not key.startswith("__")]
    return found, list({id(each): each for each in _self_seeding([found, *own], 4)}.values())


_function = functools.cache(_load_afresh)
# A job has two only while its ranks replace their Loaders.
_data_set = functools.lru_cache(2)(_load_afresh)


def _self_seeding(things: list[Any], depth: int) -> Iterator[Any]:
    """Albumentations' transforms ignore the global generators."""
    for thing in things:
        if isinstance(thing, type | types.ModuleType):
            continue
        if hasattr(type(thing), "set_random_seed"):
            yield thing
        elif depth and isinstance(thing, list | tuple | dict) and len(thing) <= 64:
            yield from _self_seeding(
                list(thing.values() if isinstance(thing, dict) else thing), depth - 1
            )
        elif depth and isinstance(members := getattr(thing, "__dict__", None), dict):
            yield from _self_seeding(list(members.values()), depth - 1)


def _seed(seed: int, own: list[Any]) -> None:
    # Each gets other bits, or Python's and NumPy's would draw the same numbers.
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed ^ seed >> 32)
    if mxnet := sys.modules.get("mxnet"):
        mxnet.random.seed(seed >> 33)
    for number, each in enumerate(own, 1):
        each.set_random_seed(seed << 8 | number & 0xFF)


def _run(call: Call, policy: Policy, begun: int, item: Any, seed: int) -> dict[str, Any] | str:
    """A sample's fields, or why there are none."""
    found, own = _load(call, policy)
    os.write(begun, b".")
    try:
        with _ending_copies():
            _seed(seed, own)
            if call.arguments is not None:
                return fields_of(found[item], call)
            if not isinstance(result := found(item, np.random.default_rng(seed)), Mapping):
                raise TypeError(f"it must return the sample's dict, not {type(result).__name__}")
            return fields_of(result, call)
    except Exception as error:
        if (
            isinstance(error, ConnectionError | TimeoutError)
            or getattr(error, "errno", 0) in _PASSING
        ):
            raise UnavailableError(f"{call.target} raised {error!r}") from None
        return f"{call.target} raised an exception:\n{traceback.format_exc()}"


def _size_and_classes(call: Call, policy: Policy) -> tuple[int, list[str]]:
    found, _ = _load(call, policy)
    with _ending_copies():
        classes = getattr(found, "classes", getattr(found, "synsets", ()))
        return len(found), list(map(str, classes if isinstance(classes, Iterable) else ()))


def _refuse_breakpoint(*_: object, **__: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        raise RuntimeError("breakpoint() has no terminal in a worker; call the code directly")


def _serve() -> None:
    os.environ[LOADING_USERS_CODE] = "1"
    if os.environ.get("PYTHONBREAKPOINT", "") in ("", "0"):
        sys.breakpointhook = _refuse_breakpoint
    parent = parent_connection()
    with contextlib.suppress(EOFError, OSError):
        # A byte goes to `begun` before each sample, so that the worker knows which one hangs.
        policy, begun = parent.recv()
        parent.send(os.getpid())
        if policy.path:
            sys.path[:], sys.argv[:] = policy.path, policy.argv
        while parent.poll(_IDLE_SECONDS):
            number, call, items = parent.recv()
            try:
                if items is None:
                    parent.send((number, _size_and_classes(call, policy)))
                else:
                    parent.send((number, [_run(call, policy, begun, *each) for each in items]))
            except FeedlineError as error:
                parent.send((number, error))
            sys.stdout.flush()  # It may be killed at any time from now on.


if __name__ == "__main__":
    _serve()
    os._exit(0)  # Users' threads and exit handlers must not keep an idle process alive.
