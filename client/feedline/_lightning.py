"""The callback that Lightning adds to each Trainer, which finds it through an entry point.

It tells Feedline's loaders which ranks share the data, and makes a run that was stopped in
mid-epoch go on there. It does nothing to other loaders.
"""

from __future__ import annotations

import enum
import functools
import sys
from typing import TYPE_CHECKING, Any

from feedline._frameworks.ranks import Placement
from feedline._frameworks.tensors import with_each
from feedline.errors import SpecError
from feedline.loader.cursor import Cursor
from feedline.torch import DataLoader

if TYPE_CHECKING or "pytorch_lightning" not in sys.modules or "lightning.pytorch" in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

_COUNTS = ("ready", "started", "processed", "completed")
# Where a checkpoint of the fit loop has its stateful loaders' states.
_STATES = "combined_loader"


class _Saved(enum.Enum):
    """When in its epoch a checkpoint was saved."""

    # Some batches are left.
    MID_EPOCH = enum.auto()
    # At the end of the last batch. Lightning goes on with the next epoch.
    ON_LAST_BATCH = enum.auto()
    # In the validation after that. Lightning has yet to end the epoch.
    AFTER_LAST_BATCH = enum.auto()
    BETWEEN_EPOCHS = enum.auto()


class FeedlineCallback(Callback):
    def __init__(self) -> None:
        # What the checkpoint has, from its loading until training starts.
        self._resumed: tuple[_Saved, list[dict[str, Any]]] | None = None
        # How many batches had been trained on, and where the loaders were before the next.
        self._trained: tuple[int, list[Cursor]] | None = None
        # The loaders' states when training ended. Lightning forgets its loaders in `validate`.
        self._final_states: list[Any] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # No callback is shown a loader before its length is used, but the strategy is.
        trainer.strategy.process_dataloader = functools.partial(_process, trainer)
        self._trained = None
        if stage == "fit":
            self._resumed, self._final_states = None, []

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint and (states := self._final_states or self._states(trainer)):
            checkpoint["loops"]["fit_loop"]["state_dict"][_STATES] = states

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if trainer.state.fn == "fit" and (states := _own_states(loop)):
            self._resumed = _correct_counts(loop), states

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        resumed, self._resumed = self._resumed, None
        _stop_prefetching(trainer)
        if resumed is not None:
            _resume(trainer, *resumed)
        self._note_trained(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        for loader in _own_loaders(trainer):
            if not loader._follows_sampler:
                loader._follows_sampler = True
                loader._progress.begin_epoch(trainer.fit_loop.epoch_progress.current.processed)
        self._note_trained(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._trained is not None:
            self._note_trained(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_training(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_training(trainer)

    def _end_training(self, trainer: Any) -> None:
        if self._trained is not None:
            for loader in _own_loaders(trainer):
                loader._follows_sampler = True
            self._final_states, self._trained = self._states(trainer), None

    def _note_trained(self, trainer: Any) -> None:
        cursors = [each._progress.cursor for each in _own_loaders(trainer)]
        self._trained = (_batches_trained(trainer), cursors) if cursors else None

    def _states(self, trainer: Any) -> list[Any]:
        """They leave out a batch that was taken and not trained on, as after an exception."""
        if self._trained is None:
            return []
        (count, cursors), own = self._trained, _own_loaders(trainer)
        states = {id(each): each.state_dict() for each in _stateful(trainer)}
        if count == _batches_trained(trainer):
            for loader, cursor in zip(own, cursors, strict=False):
                # The data may have changed as the epoch began.
                if not (cursor.position or cursor.is_stream):
                    cursor = loader._progress.cursor.at(cursor.epoch)
                states[id(loader)] = loader._state_at(cursor)
        return [states[id(each)] for each in _stateful(trainer)]


def _process(trainer: Any, dataloader: Any) -> Any:
    if isinstance(dataloader, DataLoader):
        ranks = trainer.global_rank, trainer.world_size
        shards = trainer._accelerator_connector.use_distributed_sampler
        dataloader._place(Placement.of(*ranks, trainer.distributed_sampler_kwargs), shards)
    return type(trainer.strategy).process_dataloader(trainer.strategy, dataloader)


def _stateful(trainer: Any) -> list[Any]:
    found: list[Any] = []
    with_each(trainer.train_dataloader, "load_state_dict", found.append)
    return found


def _own_loaders(trainer: Any) -> list[DataLoader]:
    return [each for each in _stateful(trainer) if isinstance(each, DataLoader)]


def _own_states(loop: dict[str, Any]) -> list[dict[str, Any]]:
    states = loop.get("state_dict", {}).get(_STATES, [])
    return [each for each in states if "fingerprint" in each and "position" in each]


def _batches_trained(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def _correct_counts(loop: dict[str, Any]) -> _Saved:
    """Makes a checkpoint count the batches and the epochs that were trained on, and no others."""
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    batch, epoch = batches["current"], epochs["current"]
    if batch["ready"] > batch["processed"]:
        batches["is_last_batch"] = False
        for counts in (batch, batches["total"]):
            counts["ready"] = counts["started"] = counts["processed"]
    is_open = epoch["started"] > epoch["processed"]
    # Lightning counts an epoch that `max_steps` has stopped as finished.
    is_cut_short = epoch["started"] and any(each["position"] for each in _own_states(loop))
    if not batches["is_last_batch"] and (is_open or is_cut_short):
        for counts in epochs.values():
            counts["processed"] = counts["completed"] = counts["started"] - 1
        return _Saved.MID_EPOCH
    if is_open and batch["completed"] == batch["processed"]:
        return _Saved.AFTER_LAST_BATCH
    for counts in epochs.values():
        counts.update(dict.fromkeys(_COUNTS, counts["processed"] + is_open))
    for counts in (batch, batches["total"]):
        counts["completed"] = counts["processed"]
    return _Saved.ON_LAST_BATCH if is_open else _Saved.BETWEEN_EPOCHS


def _stop_prefetching(trainer: Any) -> None:
    """Lightning takes a batch ahead from a loader with no length, which a checkpoint would lose."""
    streams = [each for each in _own_loaders(trainer) if each._given.is_stream]
    if not streams:
        return
    fetcher = trainer.fit_loop._data_fetcher
    if len(streams) < len(trainer.fit_loop._combined_loader.flattened):
        raise SpecError("Lightning cannot combine a Stream with a loader that has epochs")
    if ahead := len(getattr(fetcher, "batches", ())):
        for progress in (each._progress for each in streams):
            progress.load(progress.cursor.advanced(-ahead))
        fetcher.batches.clear()
        fetcher.fetched -= ahead
    fetcher.prefetch_batches = 0


def _resume(trainer: Any, saved: _Saved, states: list[dict[str, Any]]) -> None:
    """Lightning ends an epoch by its count of batches, which may be of another size by now."""
    fit, loaders = trainer.fit_loop, _own_loaders(trainer)
    if saved in (_Saved.ON_LAST_BATCH, _Saved.BETWEEN_EPOCHS):
        # Under `max_steps`, it would go on counting the batches of the epoch that is over.
        fit.epoch_loop.restarting = False
        fit.epoch_loop._batches_that_stepped += saved is _Saved.ON_LAST_BATCH
    if not loaders:
        return
    if saved is not _Saved.BETWEEN_EPOCHS:
        # Lightning loads none of them if `estimated_stepping_batches` has set the loaders up.
        for loader, state in zip(loaders, states, strict=saved is _Saved.MID_EPOCH):
            loader.load_state_dict(state)
    for loader in loaders:
        # Lightning's count is not the epoch of a short loader that it cycles.
        loader._follows_sampler = False
        if saved is not _Saved.MID_EPOCH:
            loader._progress.begin_epoch(fit.epoch_progress.current.started)
    if loaders[0]._given.is_stream:
        return
    cursor = (longest := max(loaders, key=len))._progress.cursor
    if saved is _Saved.AFTER_LAST_BATCH:
        fit._data_fetcher.done = True
        _leave_batches(trainer, 0)
    elif cursor.current.steps.origin and trainer.num_training_batches == len(longest):
        _leave_batches(trainer, cursor.remaining)


def _leave_batches(trainer: Any, left: int) -> None:
    if (total := trainer.num_training_batches) != float("inf"):
        counts = trainer.fit_loop.epoch_loop.batch_progress.current
        shift = total - left - counts.processed
        for name in _COUNTS:
            setattr(counts, name, getattr(counts, name) + shift)
