"""Reads data sets on the Hugging Face Hub, each at one commit.

huggingface_hub finds the token. Its own requests would wait out a rate limit for minutes, and
would ask the Hub again for each range of a file.
"""

from __future__ import annotations

import errno
import functools
import json
import os
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from feedline.errors import AccessError, DataError, SpecError, needed, printable
from feedline.wire.urls import redacted
from feedline_server.storage.stores.base import (
    REQUESTS_AT_ONCE,
    DeniedError,
    Listing,
    Stat,
    Store,
    is_on,
)
from feedline_server.storage.stores.web import Client, Reply, origin

# As for huggingface_hub, only these revisions may have a slash that is not percent-encoded.
_URL = re.compile(
    r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?/(.*)",
    re.ASCII | re.DOTALL,
)
_PATTERN = re.compile(r"(^|/)[^/]*[*?[{].*", re.DOTALL)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# After this many listings of folders, one of the whole repository is likely to cost less.
_MOST_LISTINGS = 8
_MOST_SIGNED = 20_000
_LOG_IN = "set the worker's HF_TOKEN, or run `hf auth login` there"


class _Place(NamedTuple):
    repository: str
    revision: str
    path: str


class _Tree:
    """What has been listed of one commit, which never changes."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.folders: dict[str, Listing] = {}
        # The folders that were listed with all below them.
        self.whole: list[str] = []
        self.listings = 0

    def knows(self, folder: str, is_whole: bool) -> bool:
        if any(map(f"{folder}/".startswith, self.whole)):
            return True
        return folder in self.folders and not (is_whole and self.folders[folder][0])

    def add(self, top: str, is_whole: bool, entries: list[Any]) -> None:
        found: dict[str, Listing] = {top: ([], {})}
        for entry in entries:
            folder, name = os.path.split(entry["path"])
            folders, files = found.setdefault(folder, ([], {}))
            if entry["type"] == "directory":
                folders.append(name)
                continue
            # A SHA-256, or git's id of the blob. A gated repository may hide them.
            tag = (entry.get("lfs") or entry)["oid"]
            tag = tag if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", tag) else ""
            files[name] = Stat(int(entry["size"]), tag, bool(tag))
        below = os.path.join(top, "")
        self.folders |= {f: each for f, each in found.items() if f"{f}/".startswith(below)}
        self.whole += [below] if is_whole else []
        self.listings += 1


class Hub(Store):
    """A revision that is no commit stands for the commit that it named when first read."""

    scheme = "hf"

    def __init__(self, name: str, check: Callable[[str], object]) -> None:
        super().__init__(name, check)
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if not self._endpoint.startswith(("https://", "http://")):
            raise SpecError(f"HF_ENDPOINT={self._endpoint} must begin with https:// or http://")
        self._client = Client("hub", functools.partial(_headers_for, origin(self._endpoint)))
        self._lock, self._pinning = threading.Lock(), threading.Lock()
        self._pins: dict[str, str] = {}
        self._trees = functools.lru_cache(64)(lambda repository, commit: _Tree())
        # Where the Hub has sent the reader of each large file, the oldest first.
        self._signed: dict[_Place, str] = {}
        self._signing = [threading.Lock() for _ in range(REQUESTS_AT_ONCE)]

    @classmethod
    def spellings(cls, url: str) -> list[str]:
        """A root with no revision allows all of them, as a Loader reads at a commit."""
        plain = super().spellings(url)
        found = _URL.fullmatch(plain[0]) if plain else None
        return [*plain, f"hf://datasets/{found[1]}/{found[3]}"] if found else plain

    @classmethod
    def root(cls, url: str) -> str:
        root = super().root(url)
        if (found := _URL.fullmatch(root)) and found[2] and not _COMMIT.fullmatch(found[2]):
            raise SpecError(
                f"the data root {url} has a revision that may move; give its commit, or no revision"
            )
        return root

    def pinned(self, url: str, pins: dict[str, str]) -> str:
        repository, commit, path = self._place(url, pins)
        slash = "/" if url.endswith("/") else ""
        return f"hf://datasets/{repository}@{commit}/{path}".rstrip("/") + slash

    def stat(self, url: str) -> Stat:
        place = self._place(url, self._pins)
        folder, name = os.path.split(place.path)
        stat = self._listing(url, place._replace(path=folder), is_whole=False)[1].get(name)
        if stat is None:
            raise _absent(url)
        return stat

    def listing(self, folder: str) -> Listing:
        return self._listing(folder, self._place(folder, self._pins), is_whole=True)

    def get(self, url: str, start: int, stop: int) -> tuple[Any, Stat]:
        # The listing's tag stands, as the CDN has ETags of its own.
        place, stat, problem = self._place(url, self._pins), self.stat(url), f"cannot read {url}"
        if start >= stat.size:
            return b"", stat
        address = None
        for _ in range(2):
            # The Hub itself serves the small files that git holds.
            is_in_git = len(stat.tag) == 40
            address = self._file_url(place) if is_in_git else self._sign(url, place, address)
            reply = self._ask(url, address, span=(start, stop))
            if reply.status in (200, 206) or self._is_own(reply.url):
                break
        else:
            raise AccessError(
                f"{problem}: {origin(reply.url)}, where the Hub keeps it, answers {reply.status} "
                "to a new signature; check that no proxy or firewall blocks that host"
            )
        data, sent = self._client.part_of(problem, self._accepted(url, place, reply), start, stop)
        if sent.size != stat.size:
            raise DataError(
                f"{problem}: the Hub lists {stat.size:,} bytes, and sends a file of "
                f"{sent.size:,}; check the worker's HF_ENDPOINT and proxy"
            )
        return data, stat

    def _place(self, url: str, pins: dict[str, str]) -> _Place:
        """With the commit for its revision."""
        found = _URL.fullmatch(self.spellings(url)[0])
        if not found or unquote(found[2] or "") in (".", ".."):
            raise SpecError(f"{url} must have the form hf://datasets/OWNER/NAME[@REVISION][/PATH]")
        place = _Place(found[1], unquote(found[2] or "main"), found[3].rstrip("/"))
        if _COMMIT.fullmatch(place.revision):
            return place
        api = f"{self._api_url(place, 'revision')}?expand=sha"
        with self._pinning:
            if api not in pins:
                info = _json_of(url, self._accepted(url, place, self._ask(url, api)))
                if not (isinstance(info, dict) and _COMMIT.fullmatch(str(info.get("sha")))):
                    raise _not_the_hub(url)
                pins[api] = info["sha"]
            return place._replace(revision=pins[api])

    def _listing(self, url: str, folder: _Place, is_whole: bool) -> Listing:
        """With `is_whole`, all below the folder is listed too, as a search is likely to go on."""
        # A pattern is first tried as a name. The listing that it will need answers that too.
        top = folder._replace(path=_PATTERN.sub("", folder.path))
        is_whole |= top != folder
        with self._lock:
            tree: _Tree = self._trees(folder.repository, folder.revision)
        with tree.lock:
            if not tree.knows(top.path, is_whole):
                if tree.listings >= _MOST_LISTINGS:
                    top, is_whole = folder._replace(path=""), True
                entries = self._entries(url, top, is_whole)
                try:
                    tree.add(top.path, is_whole, entries)
                except (LookupError, TypeError, ValueError, AttributeError):
                    raise _not_the_hub(url) from None
            return tree.folders.get(folder.path, ([], {}))

    def _entries(self, url: str, folder: _Place, is_whole: bool) -> list[Any]:
        address = f"{self._api_url(folder, 'tree')}/{quote(folder.path, safe='')}".rstrip("/")
        reply = self._ask(url, f"{address}?recursive={str(is_whole).lower()}")
        if reply.headers.get("X-Error-Code") == "EntryNotFound":
            return []
        entries = []
        while True:
            page = _json_of(url, self._accepted(url, folder, reply))
            if not isinstance(page, list):
                raise _not_the_hub(url)
            entries += page
            link = re.search(r'<([^>]*)>[^,]*rel="?next\b', reply.headers.get("Link", ""))
            if not link:
                return entries
            reply = self._ask(url, urljoin(reply.url, link[1]))

    def _sign(self, url: str, place: _Place, refused: str | None) -> str:
        """The file's address, which serves until it is refused. The Hub counts each asking."""
        with self._signing[hash(place) % len(self._signing)]:
            if (address := self._signed.get(place)) not in (None, refused):
                return str(address)
            # With no Range, so that the signature is good for every part.
            problem = f"cannot read {url}"
            reply = self._client.ask(problem, self._file_url(place), self._is_own, "HEAD")
            address = reply.location or self._accepted(url, place, reply).url
            with self._lock:
                self._signed[place] = address
                if len(self._signed) > _MOST_SIGNED:
                    del self._signed[next(iter(self._signed))]
            return address

    def _api_url(self, place: _Place, call: str) -> str:
        revision = quote(place.revision, safe="")
        return f"{self._endpoint}/api/datasets/{place.repository}/{call}/{revision}"

    def _file_url(self, place: _Place) -> str:
        repository, commit, path = place
        return f"{self._endpoint}/datasets/{repository}/resolve/{commit}/{quote(path)}"

    def _is_own(self, address: str) -> bool:
        return origin(address) == origin(self._endpoint)

    def _ask(self, url: str, address: str, span: tuple[int, int] | None = None) -> Reply:
        def follows(target: str) -> bool:
            if not target.startswith(("https://", f"{self._endpoint.partition(':')[0]}://")):
                raise AccessError(
                    f"cannot read {url}: the Hub leads to {printable(redacted(target))}, which is "
                    "not https://"
                )
            return True

        follows(address)
        return self._client.ask(f"cannot read {url}", address, follows, span=span)

    def _accepted(self, url: str, place: _Place, reply: Reply) -> Reply:
        """Raises if it is a refusal."""
        if reply.status in (200, 206):
            return reply
        problem, code = f"cannot read {url}", reply.headers.get("X-Error-Code", "")
        said = printable(reply.headers.get("X-Error-Message", "")[:300])
        if code == "EntryNotFound":
            raise _absent(url)
        if code == "RevisionNotFound":
            raise DataError(
                f"{problem}: {place.repository} has no revision {place.revision!r}; check it, and "
                "write a slash in a branch's name as %2F"
            )
        if code == "GatedRepo":
            page = f"{self._endpoint}/datasets/{place.repository}"
            why = f"it is gated; ask for access at {page}, and for that account {_LOG_IN}"
        elif reply.status == 401 and "Invalid credentials" in said:
            why = f"the Hub does not accept the worker's token; {_LOG_IN}"
        elif code == "RepoNotFound" or reply.status == 401:
            why = f"{place.repository} does not exist, or is private; check the name, or {_LOG_IN}"
        else:
            answer = " ".join(filter(None, (str(reply.status), printable(code), said)))
            why = f"the Hub answers {answer}; check the worker's HF_TOKEN and HF_ENDPOINT"
        raise DeniedError(f"{problem}: {why}", code)


def _headers_for(hub: str, address: str) -> dict[str, str]:
    if is_on("HF_HUB_OFFLINE"):
        raise AccessError("the worker's HF_HUB_OFFLINE forbids reading hf://; unset it")
    if origin(address) != hub or is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return {}
    # Each time, as the library renews a token that is about to expire.
    token = needed("huggingface_hub", "hub", "a path in hf://").get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}


def _json_of(url: str, reply: Reply) -> Any:
    try:
        return json.loads(reply.body or b"")
    except ValueError:
        raise _not_the_hub(url) from None


def _not_the_hub(url: str) -> DataError:
    return DataError(
        f"cannot read {url}: the reply is not in the Hub's form; check the worker's HF_ENDPOINT "
        "and proxy"
    )


def _absent(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file", url)
