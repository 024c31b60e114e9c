"""Picks a worker's backend, and proves that it works before any trainer depends on it."""

from __future__ import annotations

from feedline_server.backends.base import Backend
from feedline_server.backends.cpu.backend import CpuBackend
from feedline_server.backends.probe import render_probe


def choose_backend(device: str) -> Backend:
    cpu = CpuBackend()
    render_probe(cpu)
    return cpu
