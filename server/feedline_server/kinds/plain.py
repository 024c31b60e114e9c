"""Anything that no op looks into."""

from __future__ import annotations

from feedline_server.kinds.base import Kind


class Plain(Kind):
    name = "plain"
