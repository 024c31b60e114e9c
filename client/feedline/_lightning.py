"""The callback that Lightning adds to each Trainer, which finds it through an entry point.

It tells Feedline's loaders which ranks share the data, and makes a run that was stopped in
mid-epoch go on there. It does nothing to other loaders.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from feedline._frameworks.placement import Placement
from feedline._frameworks.tensors import with_each
from feedline.torch import DataLoader

if TYPE_CHECKING or "pytorch_lightning" not in sys.modules or "lightning.pytorch" in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

_COUNTS = ("ready", "started", "processed", "completed")
# Where a checkpoint of the fit loop has its stateful loaders' states.
_STATES = "combined_loader"


class FeedlineCallback(Callback):
    def __init__(self) -> None:
        # The fit loop's checkpoint, from its loading until training starts.
        self._resumed: dict[str, Any] | None = None
        self._is_mid_epoch = False
        # The loaders' states when training ended. Lightning forgets its loaders in `validate`.
        self._final_states: list[Any] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # No callback is shown a loader before its length is used, but the strategy is.
        trainer.strategy.process_dataloader = functools.partial(_process, trainer)
        if stage == "fit":
            self._resumed, self._final_states = None, []

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._final_states and "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"]["state_dict"].setdefault(_STATES, self._final_states)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if trainer.state.fn != "fit" or not (states := _own_states(loop)):
            return
        batches = loop["epoch_loop.batch_progress"]
        is_cut_short = not batches["is_last_batch"] and any(each["position"] for each in states)
        self._resumed, self._is_mid_epoch = loop, is_cut_short or _is_mid_step(loop)
        if self._is_mid_epoch:  # Lightning counts an epoch that was stopped as finished.
            for counts in loop["epoch_progress"].values():
                counts["processed"] = counts["completed"] = counts["started"] - 1

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop, self._resumed, loaders = self._resumed, None, _own_loaders(trainer)
        if loop is None or not loaders:
            return
        for loader in loaders:
            # Lightning's count is not the epoch of a short loader that it cycles.
            loader._follows_sampler = False
        if not self._is_mid_epoch:
            for loader in loaders:
                loader._progress.begin_epoch(loop["epoch_progress"]["current"]["started"])
            return
        # Lightning loads none of them if `estimated_stepping_batches` has set the loaders up.
        for loader, state in zip(loaders, _own_states(loop), strict=True):
            loader.load_state_dict(state)
            if _is_mid_step(loop):
                _take_back_a_batch(loader)
        _count_in_new_batches(trainer, max(loaders, key=len))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        for loader in _own_loaders(trainer):
            if not loader._follows_sampler:
                loader._follows_sampler = True
                loader._progress.begin_epoch(trainer.fit_loop.epoch_progress.current.processed)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        for loader in (own := _own_loaders(trainer)):
            loader._follows_sampler = True
        self._final_states = [each.state_dict() for each in _stateful(trainer)] if own else []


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


def _is_mid_step(loop: dict[str, Any]) -> bool:
    """Whether a batch had been taken and not trained on, as in a checkpoint after an exception."""
    counts = loop["epoch_loop.batch_progress"]["current"]
    return bool(counts["ready"] > counts["processed"])


def _take_back_a_batch(loader: DataLoader) -> None:
    cursor = loader._progress.cursor
    if cursor.step:
        loader.set_epoch(cursor.epoch, cursor.step - 1)
    else:
        loader.set_epoch(cursor.epoch - 1, cursor.at(cursor.epoch - 1).remaining - 1)


def _count_in_new_batches(trainer: Any, longest: DataLoader) -> None:
    """Lightning ends an epoch by its count of batches, which may be of another size by now."""
    cursor, counts = longest._progress.cursor, trainer.fit_loop.epoch_loop.batch_progress.current
    if cursor.current.steps.origin and trainer.num_training_batches == len(longest):
        shift = len(longest) - cursor.remaining - counts.processed
        for name in _COUNTS:
            setattr(counts, name, getattr(counts, name) + shift)
