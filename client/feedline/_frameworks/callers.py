"""Finds out which framework has called a loader, where the framework has no hook that says so.

This is the only look at the stack, and tests/parity/ runs it under each of these frameworks:

- `Accelerator.prepare` and Fabric's `setup_dataloaders` only read attributes of a loader.
- Fabric and Keras give a sampler their own count of loops, which starts at 0 again on resuming.
- Keras does not tell a loader whether it trains or predicts.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple


class Caller(NamedTuple):
    # "accelerate", "fabric" or "keras". It is empty for any other caller.
    framework: str = ""
    # The framework's object whose method is running, such as the Accelerator.
    owner: Any = None
    # Keras's `fit` or `predict`, and the epoch that `fit` is in.
    method: str = ""
    epoch: int = 0


def find() -> Caller:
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
