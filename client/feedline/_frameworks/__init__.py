"""What the frameworks' loaders are made of."""

from __future__ import annotations

import importlib
import re


def require(module: str, oldest: str, extra: str) -> None:
    """Raises ImportError, which programs that can do without a framework already catch."""
    remedy = f'install Feedline with its "{extra}" extra: pip install "feedline[{extra}]"'
    try:
        version = importlib.import_module(module).__version__
    except ModuleNotFoundError as error:
        message = f"this needs {module} ({error}); {remedy}"
        raise ModuleNotFoundError(message, name=error.name) from None
    if _numbers_in(version) < _numbers_in(oldest):
        raise ImportError(f"this needs {module} {oldest} or later, not {version}; {remedy}")


def _numbers_in(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)[:3]]
