"""Reads single files from web servers. It sends no credentials but those in a URL's query."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

from feedline.errors import AccessError, SpecError, printable
from feedline.wire.urls import redacted, split_query
from feedline_server.storage.stores.base import DeniedError, Listing, Stat, Store
from feedline_server.storage.stores.web import Client, Reply

# Strict, so that no other parser can find another host in it.
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.ASCII | re.IGNORECASE)
# Some servers take a backslash for a slash, or drop what follows a semicolon.
_UP = re.compile(r"[/\\]\.\.([/\\;\0]|$)")
NAME_THE_FILES = "give a list of URLs, or a pattern with braces such as part-{000..127}.tar"


class Site(Store):
    """No tag counts as a digest, as a server may give any ETag to any content."""

    scheme = "https"

    def __init__(self, name: str, check: Callable[[str], object]) -> None:
        super().__init__(name, check)
        self._client = Client("https")

    @classmethod
    def spellings(cls, url: str) -> list[str]:
        host, *parts = split_query(url)[0].removeprefix("https://").split("/")
        if not _HOST.fullmatch(host):
            raise AccessError(
                f"{printable(redacted(url))} must have a plain host and port after https://, with "
                "no user or password; for a private file, give a signed URL"
            )
        decoded = "/".join(["", *parts])
        while decoded != (decoded := unquote(decoded)):  # A proxy and its server may each decode.
            pass
        if _UP.search(decoded):
            return []
        # Empty parts stay, as some servers tell a//b from a/b.
        names = (unquote_to_bytes(part.encode(errors="surrogateescape")) for part in parts)
        path = "".join(f"/{quote(name, safe='')}" for name in names)
        return [f"https://{host.lower().removesuffix(':443')}{path.rstrip('/')}/"]

    @classmethod
    def root(cls, url: str) -> str:
        if split_query(url)[1]:
            raise SpecError(f"the data root {redacted(url)} may not have a query; end it before ?")
        return super().root(url)

    def stat(self, url: str) -> Stat:
        # Not a HEAD, which some servers refuse and a signature for GET does not cover.
        reply = self._reply(url, 0, 1)
        first, stat = self._client.part_of(_problem(url), reply, 0, 1)
        is_html = reply.headers.get("Content-Type", "").lower().startswith("text/html")
        is_asked_for = split_query(url)[0].lower().endswith((".html", ".htm"))
        if is_html and (first == b"<" or first.isspace()) and not is_asked_for:
            # Some servers answer so for every file that they lack.
            raise DeniedError(
                f"{_problem(url)}: the server answers with a web page, as for a login or a folder; "
                "give the address that downloads the file itself",
                lacks_right=True,
            )
        return stat

    def listing(self, folder: str) -> Listing:
        raise DeniedError(
            f"cannot list {redacted(folder)}, as https:// has no listing; {NAME_THE_FILES}",
            lacks_right=True,
        )

    def get(self, url: str, start: int, stop: int) -> tuple[Any, Stat]:
        return self._client.part_of(_problem(url), self._reply(url, start, stop), start, stop)

    def _reply(self, url: str, start: int, stop: int) -> Reply:
        def follows(target: str) -> bool:
            problem = f"{_problem(url)}: it redirects to"
            if not target.startswith("https://"):
                raise AccessError(f"{problem} {printable(redacted(target))}, which is not https://")
            try:
                self.check(target.partition("#")[0])
            except AccessError as error:
                raise AccessError(f"{problem} another place, and {printable(str(error))}") from None
            return True

        # A # in a listed name is a part of it. To drop the rest would read another file.
        whole = url.replace("#", "%23")
        reply = self._client.ask(_problem(url), whole, follows, span=(start, stop))
        if reply.status in (200, 206, 416):
            return reply
        if reply.status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, "No such file", redacted(url))
        raise DeniedError(
            f"{_problem(url)}: the server answers {reply.status}; check the URL. A private file "
            "needs a signed URL that has not expired",
            str(reply.status),
            # A bucket says this of a missing file too.
            lacks_right=reply.status == 403,
        )


def _problem(url: str) -> str:
    return f"cannot read {redacted(url)}"
