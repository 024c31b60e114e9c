"""The URLs that may stand wherever a path does."""

from __future__ import annotations

URL_STARTS = ("s3://", "gs://", "az://", "https://", "hf://")
# As data roots, these allow every file and every store.
EVERYWHERE = ("/", *URL_STARTS)


def is_url(path: str) -> bool:
    return path.startswith(URL_STARTS)
