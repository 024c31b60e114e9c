"""Tells, among the files that are no samples, those that look like data from litter and notes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

# What archivers and file servers leave behind. Names that begin with a dot are left out too.
LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
# Anything else may be data, so that a format that is unknown here is never lost in silence.
_NOTE = re.compile(
    r"""
    .*\.(txt|text|md|rst|rtf|pdf|docx?|odt|html?|tex|bib|cff|nfo|log|url|lnk|webloc  # Documents
        |[ct]sv|jsonl?|xml|ya?ml|toml|ini|cfg|conf|xlsx?|ods|lst|list|names|db|sqlite3?  # Tables
        |xmp|aae|thm|cue|m3u8?|pls|lrc|srt|vtt|lab|textgrid|phn|wrd|asd|pkf|reapeaks  # Sidecars
        |md5|sha\d*|sfv|crc|sig|asc|torrent|dvc|lock|cache|metadata|identifier  # Bookkeeping
        |py|pyc|ipynb|sh|bat|m|r)  # Scripts
    |(readme|licen[cs]e|copying|copyright|notice|authors|credits|citation|changelog|changes)(-\w+)?
    |version|manifest|makefile|(md5|sha\d*|check)sums?|_success|icon\r?
    |(cover|folder|front|back|poster|fanart|thumb(nail)?|albumart.*)\.(jpe?g|png)  # Artwork
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# What marks a backup, a compressed copy, or a Windows file's other stream.
_COPY = re.compile(r"(~|\.(bak|old|orig|gz|bz2|xz|zst)|:\w+)$", re.IGNORECASE)


def is_note(path: str) -> bool:
    name = os.path.basename(path)
    names = name, _COPY.sub("", name)
    return any(each.lower() in LITTER or _NOTE.fullmatch(each) for each in names)


def lost_data(others: Iterable[str], samples: Iterable[str]) -> list[str]:
    """The others that are not notes, nor named after a sample, as its original or a sidecar is."""
    if not (suspects := [path for path in others if not is_note(path)]):
        return []
    taken = {name for path in samples for name in (path, stem_of(path))}
    return [path for path in suspects if stem_of(path) not in taken]


def stem_of(path: str) -> str:
    return os.path.splitext(path)[0]


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Searches a path from the root that begins with a slash. * and ? match within one name.

    A pattern matches a file or a folder at any depth, unless it begins with a slash.
    """

    def translated(pattern: str) -> str:
        body = re.escape(pattern.strip("/")).replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
        return f"{'^' if pattern.startswith('/') else ''}/{body}(/|$)"

    return re.compile("|".join(map(translated, patterns)), re.IGNORECASE)
