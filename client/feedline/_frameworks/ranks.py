"""Which ranks share the data, as the framework states it, or else as its caller shows."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from feedline.loader.options import Options

# `find_caller` is the only look at the stack, and tests/parity/ runs it under each of these:
#
# - `Accelerator.prepare` and Fabric's `setup_dataloaders` only read attributes of a loader.
# - Fabric and Keras give a sampler their own count of loops, which starts at 0 again on resuming.
# - Keras does not tell a loader whether it trains or predicts.


class Caller(NamedTuple):
    # "accelerate", "fabric" or "keras". It is empty for any other caller.
    framework: str = ""
    # The framework's object whose method is running, such as the Accelerator.
    owner: Any = None
    # Keras's `fit` or `predict`, and the epoch that `fit` is in.
    method: str = ""
    epoch: int = 0


def find_caller() -> Caller:
    caller, frame = Caller(), inspect.currentframe()
    while frame := frame and frame.f_back:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("keras."):
            if function in ("fit", "predict"):
                return Caller("keras", None, function, frame.f_locals.get("epoch", 0))
            caller = Caller("keras")
        elif caller.framework or module.startswith("feedline.") or function == "_set_sampler_epoch":
            continue
        elif module.endswith(("fabric.fabric", "fabric.wrappers")):
            return Caller("fabric", frame.f_locals.get("self"))
        elif module == "accelerate.accelerator":
            return Caller("accelerate", frame.f_locals.get("self"))
        else:
            break
    return caller


class Placement(NamedTuple):
    """The fields are the Loader's arguments. By default a process has all the samples."""

    rank: int = 0
    world_size: int = 1
    replicas: int = 1

    @classmethod
    def of(cls, rank: int, world_size: int, sampler: Mapping[str, int] | None) -> Placement:
        """`sampler` has the arguments that the framework would give a DistributedSampler."""
        if sampler is None:
            return cls()
        replicas, odd = divmod(world_size, sampler["num_replicas"])
        if not odd and rank // replicas == sampler["rank"]:
            return cls(rank, world_size, replicas)
        return cls(sampler["rank"], sampler["num_replicas"])

    def applied(self, options: Options) -> Options:
        """The user's own arguments stand."""
        if (options.rank, options.world_size, options.replicas) != (None, None, 1):
            return options
        return replace(options, rank=self.rank, world_size=self.world_size, replicas=self.replicas)
