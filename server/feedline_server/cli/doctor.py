"""`feedline doctor`."""

from __future__ import annotations

import platform

import click

import feedline
from feedline.wire import local
from feedline_server.kernels.cuda import findings
from feedline_server.system.cores import available_threads
from feedline_server.worker.settings import DEFAULT_GPU_MEMORY


@click.command()
def doctor() -> None:
    """Show what this machine has, try each backend, and say what to install."""
    # Slow, and only needed here.
    from feedline_server.kernels.choose import choose_backend, render_probe

    def say(subject: str, found: str) -> None:
        click.echo(f"{subject:14} {found}")

    packages, driver = findings.installed(), findings.driver()
    say("Feedline", f"{feedline.__version__} on Python {platform.python_version()}")
    say("libraries", ", ".join(f"{n} {packages.get(n)}" for n in ("grpcio", "numba", "pillow")))
    say("threads", str(available_threads()))
    say("shared memory", "yes" if local.SUPPORTED else "no; batches travel over gRPC")
    render_probe(choose_backend("cpu", 0, 0))
    say("cpu", "works")
    examined = findings.examine(driver, packages)
    for each in examined:
        say(each.subject, each.found + (f": {each.remedy}" if each.remedy else ""))
    if driver is None or any(each.remedy for each in examined):
        say("cuda", "not available, so --device auto uses the CPU")
        return
    for device in (f"cuda:{number}" for number in range(driver.gpus)):
        try:
            choose_backend(device, DEFAULT_GPU_MEMORY, 0)
            say(device, "works, and its probe matches the CPU")
        except feedline.FeedlineError as error:
            say(device, str(error))
