"""A batch on its way through the stages."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from feedline.fields import Array
from feedline.v1.worker_pb2 import Timing
from feedline.wire import layout
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.engine.decoding import BatchDecoders
from feedline_server.engine.slices import Footprint
from feedline_server.kernels.backend import Backend
from feedline_server.kinds.base import Follower, Renderer, Scope
from feedline_server.plan.draws import Draws
from feedline_server.sources.base import Reader, Reading
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context
from feedline_server.usercode.runner import Runner

Allocate = Callable[[int], Array]


@dataclass(frozen=True)
class Tools:
    backend: Backend
    sandbox: Sandbox
    runner: Runner
    # For the files that ops name.
    storage: Storage


@dataclass
class Draft:
    reader: Reader
    records: Array
    tools: Tools
    context: Context
    footprint: Footprint
    draws: Draws
    reading: Reading
    timing: Timing
    # Each is as its kind holds it, or is a Follower, which makes its pixels only when they are due.
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    # The fields that the next op gives one geometry.
    scope: Scope | None = None

    @property
    def decoders(self) -> BatchDecoders:
        given = self.reader, self.records, self.context, self.footprint, self.failures, self.timing
        return BatchDecoders(self.tools.runner, *given)

    def render(
        self, names: Iterable[str], allocate: Allocate, labels: dict[str, Array] | None = None
    ) -> layout.Packed:
        """Lays these fields out in one buffer, after the labels, and makes their pixels in it."""
        chosen = {name: self.columns[name] for name in names}
        followers = {name: each for name, each in chosen.items() if isinstance(each, Follower)}
        planned = {name: follower.lay_out() for name, follower in followers.items()}
        packed = layout.pack((labels or {}) | chosen | planned, allocate)
        if followers:
            renderer = Renderer(self.tools.backend, self.context.run, self.timing)
            columns = layout.unpack(*packed)
            views = collections.defaultdict(list)
            for name, follower in followers.items():
                if follower.trunk is None:
                    follower.render(columns[name], renderer)
                else:
                    views[follower.trunk].append((follower, columns[name]))
            for trunk, own in views.items():
                trunk.render_views(own, renderer)
        return packed
