"""The top of the command line."""

from __future__ import annotations

from typing import Any

import click

import feedline
from feedline_server.cli import admin, bench, check, doctor, index, pack, preview, serve, trace


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except feedline.FeedlineError as error:
            raise click.ClickException(str(error)) from None
        except click.UsageError as error:
            if error.ctx is None or "\n" in error.format_message():  # That is the help itself.
                raise
            hint = f"See `{error.ctx.command_path} --help`."
            raise click.UsageError(f"{error.format_message().rstrip('.')}. {hint}") from None


@click.group(
    cls=_Group,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "auto_envvar_prefix": "FEEDLINE",
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(feedline.__version__, allow_from_autoenv=False)
def command() -> None:
    """A data service for model training.

    Every flag has an environment variable. A server's --help names them, and the others' are
    FEEDLINE_COMMAND_FLAG, such as FEEDLINE_PREVIEW_COUNT.
    """


for _each in (
    *(serve.serve, serve.coordinator, serve.worker, admin.admin, admin.top),
    *(bench.bench, preview.preview, check.check, index.index, pack.pack, trace.trace),
    doctor.doctor,
):
    command.add_command(_each)
