"""Follows the epochs that a torch loader's sampler is given.

A program's own are taken as they are. Lightning, Fabric and Keras each give a count that is not
always the epoch, and would lose or repeat samples after a resumption. They tell a sampler nothing
else, so it looks at its caller.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from feedline.loader.progress import Progress

_KEY = "lightning"


class Epochs:
    def __init__(self) -> None:
        # The epoch that was named last.
        self.named: int | None = None
        # Under Lightning's `fit`: how far its count is ahead of the epoch.
        self._lead: int | None = None
        self._is_loaded = False

    def announce(self, progress: Progress, count: int, shuffles: bool) -> None:
        frames = _outer_frames()
        caller = next(
            (each for frame in frames if (each := frame.f_locals.get("self")) is not None), None
        )
        kind, epoch = type(caller).__name__, progress.cursor.epoch
        if kind == "_FitLoop":
            self._follow_lightning(progress, count, caller)
            return
        if kind == "_FabricDataLoader":  # It counts its own loops.
            count = epoch + progress.would_restart
        elif kind == "TorchDataLoaderAdapter":  # Keras counts from 0 in each call.
            count = max(epoch, _epoch_of_keras(frames, shuffles))
        progress.announce(count)
        self.named, self._lead = count, None

    def state(self) -> dict[str, Any]:
        return {} if self._lead is None else {_KEY: {"epoch": self.named, "lead": self._lead}}

    def load(self, state: Mapping[str, Any]) -> None:
        saved = state.get(_KEY, {})
        self.named, self._lead, self._is_loaded = saved.get("epoch"), saved.get("lead"), bool(saved)

    def advance(self) -> None:
        self._is_loaded = False

    def _follow_lightning(self, progress: Progress, count: int, loop: Any) -> None:
        epoch, cursor = max(count - (self._lead or 0), 0), progress.cursor
        done = loop.epoch_loop.batch_progress.current.processed
        is_unfinished = 0 < done < loop.max_batches
        if is_unfinished and self.named is None and not loop.epoch_loop.restarting:
            warnings.warn(
                "Lightning takes its last epoch for finished, though that was stopped after "
                f"{done} batches, so the rest are left out. To go on in mid-epoch, resume from a "
                "checkpoint of ModelCheckpoint(every_n_train_steps=...)",
                stacklevel=1,
            )
        if self._is_loaded and self.named is not None:
            if is_unfinished:
                self._lead = count - self.named  # It may have counted an epoch that was cut short.
                return
            # It cycles a short loader, which then runs ahead within one epoch of a long one.
            if (cursor.epoch, cursor.position) > (self.named + 1, 0):
                if epoch == self.named:
                    return
                progress.load(cursor.at(epoch))
            self._is_loaded = epoch == self.named
        progress.announce(epoch)
        self.named, self._lead = epoch, self._lead or 0


def _outer_frames() -> Iterator[FrameType]:
    """Outside Feedline, from the nearest."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("feedline."):
            yield frame


def _epoch_of_keras(frames: Iterator[FrameType], shuffles: bool) -> int:
    for frame in frames:
        is_its_own = frame.f_globals.get("__name__", "").startswith("keras.")
        if is_its_own and frame.f_code.co_name == "fit":
            return int(frame.f_locals.get("epoch", 0))
        if is_its_own and frame.f_code.co_name == "predict":
            if shuffles:
                warnings.warn(
                    "this loader shuffles, so Keras's predictions are not in the samples' order; "
                    "pass shuffle=False",
                    stacklevel=1,
                )
            break
    return 0
