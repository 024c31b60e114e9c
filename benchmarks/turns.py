"""Runs loaders in turns, each in a process of its own, once their work has been compared."""

import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from unittest import mock

import contenders
from common import (
    CHECKED_SAMPLES,
    IS_TINY,
    ROOT,
    TOLERANCE,
    DifferentWorkError,
    check_same_work,
    is_installed,
    record,
    sized,
    spread,
    wait_until_quiet,
)

FAILED = []
# For the libraries that bring no FFmpeg of their own.
FFMPEG_LIBRARIES = {"LD_LIBRARY_PATH": f"{ROOT}/.venvs/ffmpeg/lib"}


@dataclass(frozen=True)
class Contender:
    """A function in a module of contenders, and how its work is compared with the first one's."""

    function: str
    arguments: tuple = ()
    # The folder under .venvs/ whose Python runs it. By default this one does.
    environment: str = ""
    needs_ffmpeg: bool = False
    # As for `check_same_work`.
    tolerance: float | str = TOLERANCE
    fields: tuple = ()
    variables: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Setting:
    """What the contenders of one comparison share."""

    module: str
    # These go before the function's name.
    arguments: tuple = ()
    variables: dict = field(default_factory=dict)
    unmeasured: int = 16
    measured: int = 32
    checked_samples: int = CHECKED_SAMPLES


class _Process:
    def __init__(self, stack, setting, contender, words):
        python = ROOT / ".venvs" / contender.environment / "bin" / "python"
        script = ROOT / "benchmarks" / f"{setting.module}.py"
        command = [python if contender.environment else sys.executable, script, *words]
        variables = (
            setting.variables
            | contender.variables
            | (FFMPEG_LIBRARIES if contender.needs_ffmpeg else {})
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._process = subprocess.Popen(command, env=os.environ | variables, **pipes)
        stack.callback(self._process.communicate)  # It ends with its input, if it has not failed.

    def described(self, *arguments):
        with contextlib.suppress(BrokenPipeError):
            print(*arguments, file=self._process.stdin)
        if not (line := self._process.stdout.readline()):
            raise EOFError("its process has ended")
        return json.loads(line)

    timed = described


class _InThisProcess:
    """For a tiny run, which would otherwise spend most of its time on imports."""

    def __init__(self, stack, setting, contender, words):
        self._module, self._words = importlib.import_module(setting.module), words
        self._variables = contender.variables

    def described(self, samples):
        with mock.patch.dict(
            os.environ, self._variables
        ):  # A contender may set up its server there.
            contender, batches = self._module.start(*self._words)
            work = contenders.described(contender, batches, samples)
            self._figures = contenders.timed(batches, 0, 1)
            batches.close()
        return work

    def timed(self, unmeasured, measured):
        return self._figures


def take_turns(setting, named, rounds):
    """Each contender's rate in each round, and the first one's CPU seconds for a batch.

    One that fails, or whose work is not the first one's, has no rate: see `exit_if_any_failed`.
    """

    @contextlib.contextmanager
    def leaving_out_if_it_fails(name):
        """The others' figures are still worth having."""
        try:
            yield
        except (DifferentWorkError, EOFError) as error:
            FAILED.append(f"{name} ({error})")
            del running[name], results[name]

    with contextlib.ExitStack() as stack:
        running, first = {}, None
        for name, each in named.items():
            needed = [each.environment] * bool(each.environment) + ["ffmpeg"] * each.needs_ffmpeg
            if all(is_installed(environment, name) for environment in needed):
                words = list(map(str, (*setting.arguments, each.function, *each.arguments)))
                kind = _InThisProcess if IS_TINY and not needed else _Process
                running[name] = kind(stack, setting, each, words)
        results = {name: [] for name in running}
        for name, each in list(running.items()):
            with leaving_out_if_it_fails(name):
                if work := each.described(setting.checked_samples):
                    first = first or work
                    check_same_work("it", first, work, named[name].tolerance, named[name].fields)
        for count in [1] + [sized(setting.measured, 1)] * rounds:
            for name, each in list(running.items()):
                wait_until_quiet()
                with leaving_out_if_it_fails(name):
                    results[name].append(each.timed(sized(setting.unmeasured, 0), count))
    rates = {name: [rate for rate, _ in each[1:]] for name, each in results.items()}
    return rates, [seconds for _, seconds in next(iter(results.values()), [])[1:]]


def race_in(module, unit, title, named, batch, rounds, *peers, **options):
    """`options` are a Setting's."""
    print(f"\n{title}, batch {batch}: median (range) of {rounds} rounds\n", flush=True)
    setting = Setting(module, variables={"BENCH_BATCH": str(batch)}, **options)
    print_rates(rates := take_turns(setting, named, rounds)[0], *peers, unit=unit)
    return rates


def record_lead(feature, size, interface, rates):
    """That of the first contender over the best of the others."""
    ours, *peers = rates
    best = max(peers, key=lambda name: statistics.median(rates[name]))
    record(
        feature,
        size,
        interface,
        best,
        [a / b for a, b in zip(rates[ours], rates[best], strict=True)],
    )


def print_rates(rates, *peers, unit="Images"):
    """With ratios to the best of each peer's settings that ran, taken round by round."""
    settings = ([name for name in rates if name.startswith(peer)] for peer in peers)
    best = [max(each, key=lambda n: statistics.median(rates[n])) for each in settings if each]
    print(f"| Loader | {unit}/s |", *(f"Against {name} |" for name in best))
    print("|---" * (2 + len(best)) + "|")
    for name, own in rates.items():
        ratios = ([a / b for a, b in zip(own, rates[peer], strict=True)] for peer in best)
        print(f"| {name} | {spread(own)} |", *(f"{spread(each, '{:.2f}')} |" for each in ratios))


def exit_if_any_failed():
    if FAILED:
        sys.exit(f"These failed, and are missing above: {'; '.join(FAILED)}")
