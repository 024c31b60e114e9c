"""The names of the columns that hold a conversation: TRL's, and ShareGPT's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

_OF_MESSAGES = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
COLUMNS = (*_OF_MESSAGES, "system", "tools", "chat_template_kwargs")
IMAGES = ("images", "image")
SIDES = ("chosen", "rejected")
# Of a part that is an image: the keys that may hold its path.
PATH_KEYS = ("image", "path", "url")


def is_pair(names: Collection[str]) -> bool:
    return all(side in names for side in SIDES)


def has_conversation(names: Collection[str]) -> bool:
    has_completion = "prompt" in names and "completion" in names
    return "messages" in names or "conversations" in names or has_completion or is_pair(names)


def paths_in(row: Mapping[str, Any]) -> list[str]:
    """Those that the parts of its messages give for their images."""
    turns = next((row[name] for name in _OF_MESSAGES if isinstance(row.get(name), list)), ())
    contents = (each.get("content") for each in turns if isinstance(each, dict))
    parts = (part for each in contents if isinstance(each, list) for part in each)
    images = (part for part in parts if isinstance(part, dict) and part.get("type") == "image")
    found = (next(filter(None, map(part.get, PATH_KEYS)), None) for part in images)
    return [path.removeprefix("file://") for path in found if isinstance(path, str)]
