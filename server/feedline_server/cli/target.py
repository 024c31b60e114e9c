"""The PATH_OR_PIPELINE of the commands that read data."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click
from rich import progress
from rich.console import Console

import feedline as fl
from feedline.errors import DataError, SpecError, printable
from feedline_server.cli.options import together

_PLAIN: dict[str, Callable[[str], fl.sources.Source]] = {
    "folder": fl.sources.ImageFolder,
    "audio": fl.sources.AudioFolder,
    "video": fl.sources.VideoFolder,
    "webdataset": fl.sources.WebDataset,
    "parquet": fl.sources.Parquet,
    "table": fl.sources.Table,
    "text": fl.sources.TextLines,
    "tokens": fl.sources.TokenFile,
    "libsvm": fl.sources.LibSVM,
}
_FORMATS = {
    ".rec": "recordio",
    ".lst": "list",
    ".json": "coco",
    ".parquet": "parquet",
    **dict.fromkeys((".csv", ".tsv", ".jsonl", ".ndjson", ".arrow", ".feather"), "table"),
    ".txt": "text",
    ".bin": "tokens",
    ".tar": "webdataset",
    ".tgz": "webdataset",
    ".svm": "libsvm",
    ".libsvm": "libsvm",
}
_HELP = """

PATH_OR_PIPELINE is a pipeline file (.yaml or .json), a folder of classes with images, sound or
video, a COCO .json, or a .rec, .lst, .tar, .parquet, .csv, .jsonl, .txt, .bin or .svm. For several
tars or Parquet files, give their folder or a quoted pattern. A pipeline file's Python is run, and
is looked for beside it and in the working folder."""


def on_pipeline(command: Callable[..., Any], required: bool = True) -> Callable[..., Any]:
    """Calls the command with the Pipeline, if one is given, and whether a file described it."""

    @together(
        click.argument("path_or_pipeline", required=required),
        click.option(
            "--format",
            "form",
            type=click.Choice(sorted({*_PLAIN, *_FORMATS.values()})),
            help="Where the name does not tell it.",
        ),
        click.option("--detection", is_flag=True, help="A .rec or .lst has MXNet's box labels."),
        click.option(
            "--images",
            "--root",
            metavar="DIR",
            help="The images of a COCO .json, or a .lst's root.",
        ),
        click.option(
            "--chat", metavar="DIR", help="A model's folder, for a table of conversations."
        ),
    )
    @functools.wraps(command)
    def run(
        path_or_pipeline: str | None,
        form: str | None,
        detection: bool,
        images: str | None,
        chat: str | None,
        **flags: Any,
    ) -> Any:
        if (path := path_or_pipeline) is None:
            return command(None, False, **flags)
        if not ("://" in path or os.path.exists(path) or glob.has_magic(path) or "{" in path):
            raise DataError(f"there is no file or folder {path!r}")
        if chat is not None:
            return command(fl.Pipeline(fl.sources.Table(path), [fl.ops.Chat(chat)]), True, **flags)
        if form is None and Path(path).is_file() and _is_json_array(Path(path)):
            form = "table"
        if form is None and _is_pipeline_file(Path(path)):
            sys.path += [os.path.dirname(os.path.abspath(path)), os.getcwd()]
            return command(fl.Pipeline.load(path), True, **flags)
        return command(fl.Pipeline(_source_at(path, form, detection, images)), False, **flags)

    run.__doc__ = "\n".join(map(str.strip, f"{command.__doc__}{_HELP}".splitlines()))
    return run


def _is_json_array(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    with open(path, "rb") as file:
        return file.read(64).lstrip(b"\xef\xbb\xbf \r\n")[:1] == b"["


def _is_pipeline_file(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return path.suffix.lower() in (".yaml", ".yml")
    with open(path, "rb") as file:  # In a pipeline file these keys hold paths, and in COCO lists.
        return not re.search(
            rb'"(annotations|categories|licenses|images)"\s*:\s*\[', file.read(1 << 20)
        )


def _source_at(
    path: str, form: str | None, detection: bool, images: str | None
) -> fl.sources.Source:
    if form is None and os.path.isdir(path):
        path = _held_in(Path(path)) or path
    is_folder = os.path.isdir(path) or ("://" in path and not Path(path).suffix)
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.lower())).suffix
    form = form or (_kind_of_folder(path) if is_folder else _FORMATS.get(suffix))
    if form is None:
        raise SpecError(f"the name {path!r} does not tell its format; pass --format")
    if form == "recordio":
        return fl.sources.RecordIO(path, detection=detection)
    if form == "list":
        return fl.sources.ImageList(path, images, detection)
    if form == "coco":
        if (folder := images or _coco_images(Path(path))) is None:
            raise SpecError(f"cannot tell where the images of {path} are; pass --images DIR")
        return fl.sources.Coco(path, folder)
    return _PLAIN[form](path)


def _kind_of_folder(path: str) -> str:
    """By the commonest among its first files. Images win a tie."""
    from feedline_server.codecs import clips, sounds  # Slow, and only needed here.
    from feedline_server.sources.formats.folders import IMAGE_SUFFIXES

    first = [each.name.lower() for each in itertools.islice(Path(path).glob("[!.]*/**/*.*"), 100)]
    suffixes = {"folder": IMAGE_SUFFIXES, "audio": sounds.SUFFIXES, "video": clips.SUFFIXES}
    return max(suffixes, key=lambda form: sum(name.endswith(suffixes[form]) for name in first))


def _held_in(folder: Path) -> str | None:
    """What a folder stands for, unless it is one of classes."""
    if any(each.is_dir() for each in folder.glob("[!.]*")):
        found = [
            p for p in folder.glob("[!.]*.json") if _coco_images(p) and not _is_pipeline_file(p)
        ]
        return str(found[0]) if len(found) == 1 else None
    suffix = next((s for s in (".tar", ".parquet") if any(folder.glob(f"[!.]*{s}"))), None)
    return suffix and os.path.join(folder, f"*{suffix}")


def _coco_images(annotations: Path) -> Path | None:
    # As COCO itself lays them out: annotations/instances_val2017.json beside val2017/.
    split, here = annotations.stem.rpartition("_")[2], annotations.absolute().parent
    for folder, name in itertools.product(
        (here, here.parent), (split, f"images/{split}", "images")
    ):
        if (folder / name).is_dir():
            return folder / name
    return None


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)


@contextlib.contextmanager
def progress_bar(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances it. It is on stderr, and stdout stays clean."""
    columns = [*progress.Progress.get_default_columns(), progress.MofNCompleteColumn()]
    console = Console(stderr=True, soft_wrap=True)
    with progress.Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        yield functools.partial(bar.advance, bar.add_task(doing, total=total))
