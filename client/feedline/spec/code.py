"""How users' code reaches a worker: by its name where that finds it, and otherwise as a pickle."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import io
import json
import mmap
import multiprocessing
import os
import symtable
import sys
from collections.abc import Mapping
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import SpecError, needed, printable
from feedline.fields import Array
from feedline.spec.arguments import is_importable_name
from feedline.wire import limits


class Code(NamedTuple):
    target: str
    # As JSON. If it is pickled, they only serve to know it again in a checkpoint.
    arguments: str
    digest: str | None = None
    pickle: bytes = b""

    @property
    def attached(self) -> dict[str, bytes]:
        return {self.digest: self.pickle} if self.digest else {}


def code_of(user: str, code: Any, args: dict[str, Any] | None, keeps_keys: bool = True) -> Code:
    """`args` is None for a data set that is already made. `user` names the op or the source.

    With `keeps_keys`, a dict whose keys JSON would turn into text is pickled.
    """
    if args is not None and not (isinstance(code, str) or callable(code)):
        raise SpecError(f'{user} takes a function or "module:name", not a {type(code).__name__}')
    target = code if isinstance(code, str) else _name_of(code)
    is_named = isinstance(code, str) or (args is not None and _is_found_by_name(code, target))
    with contextlib.suppress(TypeError, ValueError):
        arguments = json.dumps(args or {}, sort_keys=True, default=os.fspath)
        if is_named and not (keeps_keys and _has_other_keys(args)):
            return Code(target, arguments)
    return pickled(user, code, args, target)


def pickled(user: str, code: Any, args: dict[str, Any] | None, target: str) -> Code:
    library = needed("cloudpickle", "server", f"{user}({target}), which runs on a private server,")
    try:
        _dump(library, (code, args), file := io.BytesIO())
    except Exception as error:  # An object's own methods may raise anything.
        raise SpecError(
            f"{user}: {shown(target)} cannot be sent to the process that will run it "
            f"({error}). Have it open files, locks and connections when it is first used"
        ) from error
    # An object may differ from run to run in ways that do not matter, so only plain values count.
    known = {
        k: v for k, v in (args or {}).items() if isinstance(v, str | int | float | os.PathLike)
    }
    arguments = json.dumps(known, sort_keys=True, default=os.fspath)
    name, data = printable(target)[: limits.NAME_LENGTH], file.getvalue()
    return Code(name, arguments, hashlib.sha256(data).hexdigest(), data)


def shown(target: str) -> str:
    """Checkpoints know a framework's data set by the name of its wrapper, which users do not."""
    return "dataset" if target.endswith(".samples:_Pickling") else target


def refusal_of(target: str, what: str) -> str:
    return (
        f"{shown(target)} is, or is given, a Python object, which cannot be {what}. Put the code "
        'at the top level of a module, name it as "module:name", and pass it arguments that JSON '
        "can hold"
    )


def is_out_of_reach(target: str) -> bool:
    """Whether it names something of the main script's that importing the script would not give."""
    module, _, name = target.partition(":")
    if module != "__main__" or not hasattr(sys.modules[module], name):
        return False
    try:
        statements = ast.parse(Path(sys.modules[module].__file__ or "").read_bytes()).body
    except (AttributeError, OSError, SyntaxError, ValueError):
        return True
    guarded = [each for each in statements if _is_guard(each)]
    imported = [each for each in statements if each not in guarded]
    return not guarded or name in _bound_in(guarded) or name not in _bound_in(imported)


def _bound_in(statements: list[ast.stmt]) -> set[str]:
    table = symtable.symtable("\n".join(map(ast.unparse, statements)), "script", "exec")
    return {each.get_name() for each in table.get_symbols() if each.is_assigned()}


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _name_of(code: Any) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    named = code if isinstance(getattr(code, "__qualname__", None), str) else type(code)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"


def _is_found_by_name(code: Any, target: str) -> bool:
    # A function that `exec` has made may have no module.
    has_name = hasattr(code, "__qualname__") and getattr(code, "__module__", None)
    if not (has_name and is_importable_name(target)):
        return False
    module, _, name = target.partition(":")
    home = sys.modules.get(module)
    if module == "__main__" and not os.path.isfile(getattr(home, "__file__", None) or ""):
        return False
    # A wrapper that has copied another function's name is not that function.
    return getattr(home, name, code) is code or not hasattr(code, "__wrapped__")


def _has_other_keys(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(not isinstance(k, str) or _has_other_keys(v) for k, v in value.items())
    return isinstance(value, list | tuple) and any(map(_has_other_keys, value))


class Signature(NamedTuple):
    digest: bytes
    # Whether it has memory through which the trainer means to reach forked workers.
    is_shared: bool


def signature_of(value: Any) -> Signature | None:
    """Equal if a pickle would be. It copies no array, so it is many times as quick as one."""
    library, hashes = (needed(name, "server", "a data set") for name in ("cloudpickle", "xxhash"))
    digest = hashes.xxh3_128()
    try:
        is_shared = _dump(library, value, SimpleNamespace(write=digest.update))
    except Exception:
        return None
    return Signature(digest.digest(), is_shared)


def _dump(library: Any, value: Any, file: Any) -> bool:
    """Gives whether it has copied shared memory.

    A module that was loaded from a path, as tests and settings are, cannot be imported.
    """
    shared = []
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    seen = {"__main__", *library.list_registry_pickle_by_value()}

    class Pickler(library.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if type(part) is tensor and not part.is_sparse and part.is_shared():
                shared.append(part)
            if type(part) is Synchronized:
                shared.append(part)
                return _value, (type(part.get_obj()), part.value)
            if (type(part) is tensor and (short := _as_array(part))) or (
                type(part) is np.memmap and (short := _by_path(part))
            ):
                return short
            name = part.__module__ if isinstance(part, type | FunctionType) else "__main__"
            if name not in seen and name in sys.modules:
                seen.add(name)
                if not _can_be_imported(name):
                    library.register_pickle_by_value(sys.modules[name])
                    stack.callback(library.unregister_pickle_by_value, sys.modules[name])
            return super().reducer_override(part)

    with contextlib.ExitStack() as stack:
        Pickler(file).dump(value)
    return bool(shared)


def _value(kind: Any, value: Any) -> Any:
    return multiprocessing.Value(kind, value)


def array_of(tensor: Any) -> Array | None:
    """A view of a torch tensor, or None if NumPy has no such array."""
    try:
        array: Array = tensor.numpy()
    except (TypeError, RuntimeError):
        return None
    return array


def _as_array(tensor: Any) -> Any:
    """torch's own way is slow, and takes for each row all the storage that it is a view of."""
    if (array := array_of(tensor)) is None or not array.flags.c_contiguous or vars(tensor):
        return None
    return sys.modules["torch"].from_numpy, (array,)


def _by_path(array: np.memmap[Any, Any]) -> Any:
    """A mapped file may be larger than the memory."""
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    path, is_mapped = whole.filename, isinstance(whole.base, mmap.mmap)
    if not (is_mapped and whole.mode != "c" and path and os.path.isfile(path)):
        return None
    start = array.ctypes.data - whole.ctypes.data
    layout = array.shape, array.dtype, start, array.strides
    return _mapped, (os.fspath(path), whole.offset, whole.nbytes, *layout)


def _mapped(path: str, offset: int, size: int, shape: Any, dtype: Any, *place: Any) -> Any:
    """What is written to it stays in this process."""
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "c", offset, size), *place)


def _can_be_imported(name: str) -> bool:
    top = name.partition(".")[0]
    return any(finder.find_spec(top, None) for finder in sys.meta_path)
