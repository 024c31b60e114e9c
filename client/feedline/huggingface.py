"""Feedline for Accelerate, Transformers and TRL."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from feedline._frameworks import require

# Before this, a loader from `skip_first_batches` lost its epoch or its padding's size.
require("accelerate", "1.16", "huggingface")

from feedline._huggingface.inputs import model_inputs
from feedline._huggingface.loader import DataLoader

if TYPE_CHECKING:
    from feedline._huggingface.trainer import Trainer
    from feedline._huggingface.trl_trainers import DPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "DataLoader", "SFTTrainer", "Trainer", "model_inputs"]


def __getattr__(name: str) -> Any:
    """Transformers takes seconds to import, and Accelerate's users may not have it."""
    if name in ("DPOTrainer", "SFTTrainer"):
        require("trl", "1.21", "trl")
        return getattr(importlib.import_module("feedline._huggingface.trl_trainers"), name)
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("transformers", "4.50", "huggingface")
    return importlib.import_module("feedline._huggingface.trainer").Trainer
