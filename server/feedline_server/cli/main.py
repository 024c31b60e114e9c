"""The top of the command line."""

from __future__ import annotations

from typing import Any

import click

import feedline
from feedline_server.cli import admin, doctor, pack, serve


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except feedline.FeedlineError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(feedline.__version__)
def command() -> None:
    """A data service for model training."""


for _each in (serve.serve, serve.coordinator, serve.worker, admin.admin, doctor.doctor, pack.pack):
    command.add_command(_each)
