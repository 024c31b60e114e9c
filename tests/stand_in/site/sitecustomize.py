"""Puts this process on the stand-in. Each module is changed as it is imported, if it ever is."""

import importlib.machinery
import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))


def _replace_cupy(_):
    from stand_in import api, machine

    api.install(machine.Machine(), setattr)


def _replace_torchs_streams(tensors):
    from stand_in import for_torch

    for_torch.install(tensors, setattr)


def _show_two_cards(findings):
    cards = 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else 2
    findings.driver = lambda: findings.Driver(13, cards)


def _shorten_the_deadline(watchdog):
    if os.environ.get("STAND_IN_BATCHES") == "hang":
        watchdog.CALL_SECONDS = 2


class _AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        changes = {
            "cupy": _replace_cupy,
            "feedline._frameworks.tensors": _replace_torchs_streams,
            "feedline_server.kernels.cuda.findings": _show_two_cards,
            "feedline_server.kernels.cuda.watchdog": _shorten_the_deadline,
        }
        if name not in changes or not (
            spec := importlib.machinery.PathFinder.find_spec(name, path)
        ):
            return None
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), changes[name](module))
        return spec


sys.meta_path.insert(0, _AfterImport)
