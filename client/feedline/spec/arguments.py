"""Checks of the arguments, and the paths, that several sources and ops share."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.wire import limits
from feedline.wire.arguments import check_name, check_range
from feedline.wire.urls import EVERYWHERE, check_scheme, is_url

LARGEST_FLOAT = 3e38


def check_numbers(
    name: str, values: Sequence[float], counts: tuple[int, ...], low: float, high: float
) -> None:
    if len(values) not in counts:
        raise SpecError(f"{name} takes {' or '.join(map(str, counts))} numbers, not {len(values)}")
    for value in values:
        check_range(name, value, low, high)


def check_interval(name: str, values: Sequence[float], low: float, high: float) -> None:
    check_numbers(name, values, (2,), low, high)
    if values[0] > values[1]:
        raise SpecError(f"{name} must be (smallest, largest), not {tuple(values)}")


def check_size(size: Sequence[int]) -> None:
    check_numbers("size", size, (1, 2), 1, limits.SIDE)
    if size[0] * size[-1] > limits.PIXELS:
        raise SpecError(f"size {size[0]} by {size[-1]} is over the limit of {limits.PIXELS} pixels")


def check_fill(fill: Sequence[float]) -> None:
    check_numbers("fill", fill, (1, 3), -LARGEST_FLOAT, LARGEST_FLOAT)


def token_id(eos: int | None) -> int | None:
    if isinstance(eos, str):
        raise SpecError(f"eos is a token's id, not its text; pass tokenizer.token_to_id({eos!r})")
    return eos


def check_token(name: str, token: int) -> None:
    check_range(f"{name}, a token's id,", token, 0, (1 << 32) - 1)


def check_paths(**paths: str) -> None:
    """The first is required."""
    for place, (name, path) in enumerate(paths.items()):
        if (path or place == 0) and (not path.startswith(EVERYWHERE) or "\0" in path):
            raise SpecError(f"{name} must be an absolute path or a URL such as s3://, not {path!r}")


def check_field_names(names: Sequence[str]) -> None:
    for name in names:
        check_name("a field's name", name)
    if len(set(names)) < len(names) or any(name.startswith(".") for name in names):
        raise SpecError("the fields' names must differ, and not begin with a dot")


def check_patterns(first: str, more: Sequence[str]) -> None:
    for pattern in (first, *more):
        check_paths(pattern=pattern)


def check_digest(digest: str) -> None:
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise SpecError(f"{digest!r:.80} is not a SHA-256 digest")


def check_target(target: str, pickle: str) -> None:
    if pickle:
        check_name("the name of the code", target)
        check_digest(pickle)
    elif not is_importable_name(target):
        raise SpecError(f'{target!r} must be "module:name", of something at a module\'s top level')


def is_importable_name(target: str) -> bool:
    module, _, name = target.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), name))


def check_class_folder(source: Any) -> None:
    check_paths(root=source.root)
    if len(set(source.classes)) < len(source.classes):
        raise SpecError("classes names a class twice")


PathLike = str | os.PathLike[str]


def absolute(path: PathLike | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SpecError(f"{path!r} is not a path")
    if is_url(os.fspath(path)):
        return os.fspath(path)
    check_scheme(os.fspath(path))
    # Not abspath, which would fold "link/.." into the wrong folder.
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def is_template_text(template: object) -> bool:
    """Otherwise it is the path of a template."""
    return isinstance(template, str) and ("{{" in template or "{%" in template)
