"""Lets the torch loaders take `device="cuda"` with no card. Their tensors stay on the CPU.

All but the streams is torch's own. Work is done at once, so only a card can show a missing wait.
"""

import threading
import types

import torch

_thread = threading.local()


class Stream:
    device = torch.device("cpu")

    def __init__(self, card=None):
        pass

    def record_event(self):
        pass

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


TRAINERS = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", TRAINERS)


class _Torch:
    cuda = types.SimpleNamespace(
        is_available=lambda: True,
        Stream=Stream,
        current_stream=current_stream,
        set_stream=lambda stream: setattr(_thread, "stream", stream),
    )

    def __getattr__(self, name):
        return getattr(torch, name)


def install(tensors, assign):
    """Takes Feedline's module of that name. `assign` is `setattr`, or a monkeypatch's."""
    assign(tensors, "torch", _Torch())
    assign(torch.nn.Module, "to", lambda module, device: module)
