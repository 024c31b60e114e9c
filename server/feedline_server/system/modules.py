"""Finds the ops, sources and kinds, so that adding one needs no edit to a list."""

from __future__ import annotations

import importlib
import pkgutil
import sys


def import_all(package: str) -> None:
    """Imports each module of a package, which thereby registers what it defines."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")
