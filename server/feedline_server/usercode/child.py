"""A process that runs users' data sets and functions, one sample at a time.

It loads pickles only from the worker that started it, and from a private server's own trainer.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import json
import mmap
import os
import pickle
import sys
import time
import traceback
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

import numpy as np

from feedline.errors import AccessError, FeedlineError, SpecError, UnavailableError
from feedline.wire.child import LOADING_USERS_CODE
from feedline_server.codecs.containers import BadMediaError
from feedline_server.system import tuning
from feedline_server.system.child_process import parent_connection
from feedline_server.usercode import replies
from feedline_server.usercode.policy import (
    COLLATE,
    DATASET,
    DECODE,
    FILTER,
    Call,
    CodeFault,
    Policy,
    Watched,
)
from feedline_server.usercode.seeding import seed_all, self_seeding
from feedline_server.usercode.steps import Steps
from feedline_server.usercode.values import as_given, fields_of
from feedline_server.usercode.watching import Watch

_IDLE_SECONDS = 60.0
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)
_Loaded = tuple[Any, list[Any]]
_functions: dict[tuple[str, ...], _Loaded] = {}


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
        raise SpecError("a notebook's code cannot be found by name; pass the function itself")
    return _script(policy.script)


@functools.cache
def _script(path: str) -> types.ModuleType:
    # Under another name, so that `if __name__ == "__main__"` keeps the training from starting.
    module = sys.modules["__trainer__"] = types.ModuleType("__trainer__")
    module.__file__ = path
    SourceFileLoader("__trainer__", path).exec_module(module)
    return module


def _load(call: Call, policy: Policy) -> _Loaded:
    """The function or data set, and the objects near it that keep generators of their own."""
    loaded = _data_sets_of(call.opening) if call.role == DATASET else _functions
    if (key := (call.target, call.arguments, call.pickle)) not in loaded:
        loaded[key] = _load_afresh(call, policy)
    return loaded[key]


@functools.lru_cache(2)  # A job has two openings only while its ranks replace their Loaders.
def _data_sets_of(opening: str) -> dict[tuple[str, ...], _Loaded]:
    return {}


def _load_afresh(call: Call, policy: Policy) -> _Loaded:
    try:
        with _ending_copies():
            seed_all(0, [])
            found, args, near = (_unpickled if call.pickle else _imported)(call, policy)
            if call.role == DATASET:
                seed_all(0, [])  # So that a random split is the same in every process.
                found = found if args is None else found(**args)
                len(found)
    except FeedlineError:
        raise
    except (Exception, SystemExit):
        raise SpecError(f"cannot load {call.target}:\n{_users_traceback()}") from None
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    own = list({id(each): each for each in self_seeding([found, *near], 4)}.values())
    return found if call.role == DATASET else functools.partial(found, **args), own


def _imported(call: Call, policy: Policy) -> tuple[Any, Any, list[Any]]:
    """The code, its arguments, and the objects that it can reach."""
    module, found = _named(call.target, policy)
    near = [each for key, each in vars(module).items() if not key.startswith("__")]
    return found, json.loads(call.arguments or "{}"), near


def _named(target: str, policy: Policy) -> tuple[Any, Any]:
    name, _, attribute = target.partition(":")
    if not hasattr(module := _module(name, policy), attribute):
        raise SpecError(f"cannot load {target}: the module {name} has no attribute {attribute!r}")
    found = getattr(module, attribute)
    if not policy.allows(home := getattr(found, "__module__", None) or ""):
        raise AccessError(f"{target} comes from {home}, which --allow-module does not name")
    return module, found


def _unpickled(call: Call, policy: Policy) -> tuple[Any, Any, list[Any]]:
    assert policy.pickles
    with open(os.path.join(policy.pickles, call.pickle), "rb") as file:
        found, args = pickle.load(file)
    found = _named(found, policy)[1] if isinstance(found, str) else found
    return found, args, [*(args or {}).values(), *_reached_by(found)]


def _reached_by(code: Any) -> list[Any]:
    if isinstance(code, functools.partial):
        return [*code.args, *code.keywords.values(), *_reached_by(code.func)]
    if isinstance(code, types.MethodType):
        return [code.__self__, *_reached_by(code.__func__)]
    if isinstance(code, types.FunctionType):
        near = [each for key, each in code.__globals__.items() if not key.startswith("__")]
        with contextlib.suppress(ValueError):  # A variable that was never set.
            near += [cell.cell_contents for cell in code.__closure__ or ()]
        return [*near, *(code.__defaults__ or ())]
    methods = (getattr(type(code), name, None) for name in ("__call__", "__getitem__"))
    return [
        e for each in methods if isinstance(each, types.FunctionType) for e in _reached_by(each)
    ]


class _DrawsError(Exception):
    pass


@functools.cache
def _watch(policy: Policy) -> Watch:
    return Watch(policy, lambda call: _load(call, policy))


def _users_traceback() -> str:
    """Of the exception in hand, without the frames of this package."""
    kind, error, frames = sys.exc_info()
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(kind, error, frames))


def _reply(call: Call, policy: Policy, place: memoryview, items: list[Any] | None) -> object:
    if items is None:
        return _size_and_classes(call, policy)
    outcomes = [_run(call, policy, place, *each) for each in items]
    if not policy.watched:
        return outcomes
    return Watched(outcomes, _watch(policy).digest, _watch(policy).objection)


def _run(
    call: Call, policy: Policy, place: memoryview, item: Any, seed: int
) -> dict[str, Any] | str:
    """A sample's fields, or why there are none."""
    if call.role == DECODE:
        return _decode(call, place, item)
    watch = _watch(policy) if policy.watched else None
    found, own = _load(call, policy)
    place[0] += 1
    try:
        seed_all(seed, own)
        with _ending_copies(), watch.running(call) if watch else contextlib.nullcontext():
            if call.role == DATASET:
                return fields_of(found[item], call)
            if call.role == FILTER:
                return {FILTER: _verdict(found, as_given(item, call))}
            rng = np.random.default_rng(seed)
            unused = watch and rng.bit_generator.state
            result = found(as_given(item, call), rng)
            if watch and rng.bit_generator.state != unused:
                raise _DrawsError
            if not isinstance(result, Mapping):
                raise TypeError(f"it must return the sample's dict, not {type(result).__name__}")
            return fields_of(result, call)
    except _DrawsError:
        raise SpecError(
            f"{call.target} draws from its rng, and `prepare` runs once for all epochs; put that "
            "Map in the pipeline's ops"
        ) from None
    except Exception as error:
        return _fault(call, error)


def _fault(call: Call, error: Exception) -> str:
    if isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", 0) in _PASSING:
        raise UnavailableError(f"{call.target} raised {error!r}") from None
    return CodeFault(f"{call.target} raised an exception:\n{_users_traceback()}")


def _collated(
    call: Call, policy: Policy, place: memoryview, items: list[Any]
) -> tuple[replies.Collated, list[Any]]:
    (records, seeds, ends, failures), loaded = items, _data_sets_of(call.opening)
    if (key := (COLLATE, call.pickle)) not in loaded:
        found, own = _load(call._replace(role=DATASET), policy)
        try:
            with _ending_copies():
                found.collator.begin(policy.number)
        except Exception:
            raise SpecError(f"worker_init_fn raised an exception:\n{_users_traceback()}") from None
        loaded[key] = Steps(found.collator, own, place, functools.partial(_fault, call)), own
        tuning.keep_batches()
    began = time.perf_counter()
    try:
        with _ending_copies():
            made = loaded[key][0].made(records, seeds, ends, failures)
    except FeedlineError:
        raise
    except Exception:
        raise SpecError(f"a batch cannot be sent to the trainer:\n{_users_traceback()}") from None
    sizes = [sum(map(len, parts)) for parts in made]
    reply = replies.Collated(sizes, failures, time.perf_counter() - began)
    return reply, [part for parts in made for part in parts]


def _decode(call: Call, place: memoryview, arguments: tuple[Any, ...]) -> dict[str, Any] | str:
    module, _, name = call.target.partition(":")
    function = getattr(importlib.import_module(module), name)
    tuning.keep_frames()
    place[0] += 1
    try:
        return dict(function(*arguments))
    except BadMediaError as error:
        return error.reason
    except MemoryError:
        raise UnavailableError("the decoder is out of memory") from None
    except FeedlineError:
        raise
    except Exception as error:  # The libraries raise many kinds for a damaged file.
        return f"the decoder raised {error!r}"


def _verdict(function: Any, sample: Any) -> Any:
    with warnings.catch_warnings():
        # Before 1.25, NumPy only warns when an array is compared with a string.
        warnings.filterwarnings("error", "elementwise comparison failed", FutureWarning)
        try:
            result = function(sample)
        except FutureWarning:
            result = np.empty(0)
    if isinstance(result, np.ndarray) and result.size != 1:
        raise TypeError(
            "a filter must return true or false, not an array. To get a file's text as a string, "
            'declare it as "text"'
        )
    return np.array(bool(result))


def _size_and_classes(call: Call, policy: Policy) -> tuple[int, list[str]]:
    found, _ = _load(call, policy)
    with _ending_copies():
        classes = getattr(found, "classes", getattr(found, "synsets", ()))
        return len(found), list(map(str, classes if isinstance(classes, Iterable) else ()))


def _refuse_breakpoint(*_: object, **__: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        raise RuntimeError("breakpoint() has no terminal in a worker; call the code directly")


def _answer(
    parent: Any, number: int, call: Call, policy: Policy, place: memoryview, items: Any
) -> None:
    reply: object
    parts: list[Any] = []
    try:
        if call.role == COLLATE:
            reply, parts = _collated(call, policy, place, items)
        else:
            reply = _reply(call, policy, place, items)
    except FeedlineError as error:
        reply = error
    replies.send(parent, (number, reply))
    replies.send_parts(parent, parts)


def serve(parent: Any, descriptor: int | None = None) -> None:
    """A nursery gives the descriptor that a new process would have inherited."""
    os.environ[LOADING_USERS_CODE] = "1"
    if os.environ.get("PYTHONBREAKPOINT", "") in ("", "0"):
        sys.breakpointhook = _refuse_breakpoint
    with contextlib.suppress(EOFError, OSError):
        policy, inherited = parent.recv()
        # The sample in hand is noted there, so that the worker knows which one hangs or crashes.
        place = memoryview(mmap.mmap(inherited if descriptor is None else descriptor, 8)).cast("q")
        parent.send(os.getpid())
        if policy.path:
            sys.path[:], sys.argv[:] = policy.path, policy.argv
        while parent.poll(_IDLE_SECONDS):
            number, call, items = parent.recv()
            _answer(parent, number, call, policy, place, items)
            sys.stdout.flush()  # It may be killed at any time from now on.


if __name__ == "__main__":
    serve(parent_connection())
    os._exit(0)  # Users' threads and exit handlers must not keep an idle process alive.
