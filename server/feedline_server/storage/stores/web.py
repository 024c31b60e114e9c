"""Plain HTTP for https:// and the Hub.

obstore's client follows every redirect unseen, so it could not keep to the data roots.
"""

from __future__ import annotations

import contextlib
import email.utils
import functools
import logging
import os
import re
import ssl
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import xxhash

from feedline.errors import AccessError, DataError, UnavailableError, needed, printable
from feedline.wire.urls import redacted
from feedline_server.storage.stores.base import REQUESTS_AT_ONCE, Stat

_log = logging.getLogger(__name__)
# Brief, as the Loader retries a whole step for as long as its timeout allows.
_PAUSES_S = (0.1, 0.3, 0.9)
# A server may ask for a pause. A short one is slept, and during a longer one requests fail.
_LONGEST_SLEEP_S, _LONGEST_PAUSE_S = 2, 300
_CONNECT_TIMEOUT_S, _READ_TIMEOUT_S = 10, 30
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
# A server that ignores Range sends the whole file for each read.
_MOST_WHOLE_BYTES = 16 << 20
_COPY = "copy the file to a disk, a bucket or another server"


class Reply(NamedTuple):
    url: str
    status: int
    headers: Mapping[str, str]
    # None if it is longer than was allowed.
    body: bytes | None

    @property
    def location(self) -> str | None:
        """Where a redirect leads."""
        target = self.headers.get("Location") if self.status in _REDIRECTS else None
        return urllib.parse.urljoin(self.url, target) if target else None


class Client:
    """Follows redirects, retries briefly, and keeps no cookies. Any thread may call it.

    `headers_for` is asked again for each redirect, so a token goes only where it is meant to.
    """

    def __init__(
        self, extra: str, headers_for: Callable[[str], dict[str, str]] = lambda url: {}
    ) -> None:
        self._library = needed("urllib3", extra, "reading from the web")
        self._headers_for = headers_for
        self._pools = functools.lru_cache(16)(self._pools_for)
        # By origin, on the monotonic clock.
        self._paused_until: dict[str, float] = {}
        self._has_warned = False

    def ask(
        self,
        problem: str,
        url: str,
        follows: Callable[[str], bool],
        method: str = "GET",
        span: tuple[int, int] | None = None,
    ) -> Reply:
        """The first reply that is no redirect which `follows` accepts. Errors begin `problem`."""
        for _ in range(_MOST_REDIRECTS):
            reply = self._retried(problem, method, url, span)
            try:
                location = reply.location
            except ValueError:
                raise DataError(f"{problem}: the server redirects to what is no URL") from None
            if location is None or not follows(location):
                return reply
            url = location
        raise DataError(f"{problem}: the server redirects over {_MOST_REDIRECTS} times")

    def part_of(self, problem: str, reply: Reply, start: int, stop: int) -> tuple[bytes, Stat]:
        """The bytes that were asked for, from a reply whose status is 200, 206 or 416."""
        headers, body = reply.headers, reply.body
        tag = headers.get("ETag", "").removeprefix("W/").strip('"')
        modified = int(_time_of(headers.get("Last-Modified", "")))
        stated = headers.get("Content-Range", "")
        if reply.status == 416:
            size = re.fullmatch(r"bytes \*/(\d+)", stated)
            if start and not (size and int(size[1]) <= start):
                raise UnavailableError(f"{problem}: the server has no byte {start} of it")
            if not start and size and int(size[1]):
                raise DataError(f"{problem}: the server refuses ranges; {_COPY}")
            return b"", Stat(int(size[1]) if size else 0)
        _check_encoding(problem, reply)
        if reply.status == 206:
            found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", stated)
            end = min(stop, int(found[3])) if found else stop
            if not found or body is None or (int(found[1]), int(found[2]) + 1) != (start, end):
                raise DataError(
                    f"{problem}: asked for bytes {start}-{stop - 1}, the server gives the "
                    f"Content-Range {stated!r:.80}; {_COPY}"
                )
            if len(body) != end - start:
                raise UnavailableError(f"{problem}: the reply was cut short")
            return body, Stat(int(found[3]), tag, False, modified)
        if body is None:
            raise DataError(
                f"{problem}: the server ignores ranges, and the file is over "
                f"{_MOST_WHOLE_BYTES >> 20} MiB; {_COPY}"
            )
        if "Content-Length" not in headers and "chunked" not in _lower(reply, "Transfer-Encoding"):
            raise DataError(
                f"{problem}: the server states no length, so a broken connection would look like "
                f"the end of the file; {_COPY}"
            )
        if start and not self._has_warned:
            self._has_warned = True
            _log.warning("%s ignores ranges, so each read fetches a whole file", origin(reply.url))
        tag = tag or xxhash.xxh3_128_hexdigest(body)
        return body[start:stop], Stat(len(body), tag, False, modified)

    def _retried(self, problem: str, method: str, url: str, span: tuple[int, int] | None) -> Reply:
        host, errors, cause = origin(url), self._library.exceptions, ""
        for pause in (0, *_PAUSES_S):
            asked = self._paused_until.get(host, 0) - time.monotonic()
            if asked > _LONGEST_SLEEP_S:
                raise UnavailableError(
                    f"{problem}: {host} limits requests, and asks for {asked:.0f} s more with none"
                )
            if wait := max(pause, asked):
                time.sleep(wait)
            try:
                reply = self._once(method, url, span)
            except errors.LocationValueError:
                raise DataError(f"{problem}: {printable(redacted(url))} is no URL") from None
            except (errors.HTTPError, OSError) as error:
                if isinstance(why := next(iter(error.args), None), ssl.SSLCertVerificationError):
                    raise AccessError(
                        f"{problem}: the certificate of {host} is not accepted "
                        f"({why.verify_message}); the worker's SSL_CERT_FILE must name a PEM file "
                        "with its authority"
                    ) from None
                cause = printable(redacted(str(error)))
                continue
            if reply.status not in (408, 425, 429) and reply.status < 500:
                return reply
            cause = f"{host} answers {reply.status}"
            if asked := _pause_asked(reply):
                self._paused_until[host] = time.monotonic() + asked
        raise UnavailableError(f"{problem}: {cause}")

    def _once(self, method: str, url: str, span: tuple[int, int] | None) -> Reply:
        headers = {"User-Agent": "feedline", "Accept-Encoding": "identity"} | self._headers_for(url)
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        response = self._pools(origin(url)).urlopen(
            method,
            url,
            headers=headers,
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
        )
        # A server may answer a range that covers the file with the file.
        most = _MOST_WHOLE_BYTES
        if span and (response.status == 206 or not span[0]):
            most = max(most, span[1] - span[0])
        body = None
        try:
            if response.length_remaining is None:
                body = _at_most(response, most)
            elif response.length_remaining <= most:
                body = response.read()
        finally:
            if body is None:
                response.close()
            response.release_conn()
        return Reply(url, response.status, response.headers, body)

    def _pools_for(self, host: str) -> Any:
        library, (scheme, _, name) = self._library, host.partition("://")
        options = {
            "maxsize": REQUESTS_AT_ONCE,
            "timeout": library.Timeout(connect=_CONNECT_TIMEOUT_S, read=_READ_TIMEOUT_S),
        }
        if scheme == "https":
            options["ssl_context"] = _tls(os.environ.get("SSL_CERT_FILE"))
        proxy = urllib.request.getproxies().get(scheme)
        if not proxy or urllib.request.proxy_bypass(name):
            return library.PoolManager(**options)
        parsed = library.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        user = parsed.auth and urllib.parse.unquote(parsed.auth)
        login = library.make_headers(proxy_basic_auth=user)
        return library.ProxyManager(parsed._replace(auth=None).url, proxy_headers=login, **options)


def origin(url: str) -> str:
    """The scheme and all up to the path, so one with a user's name in it matches no other."""
    found = re.match(r"[^/]*//[^/?#]*", url)
    return redacted(found[0]).lower() if found else ""


@functools.lru_cache(4)
def _tls(file: str | None) -> ssl.SSLContext:
    """Shared, as loading the system's certificates is slow."""
    try:
        return ssl.create_default_context(cafile=file or None)
    except OSError as error:
        raise AccessError(f"cannot read SSL_CERT_FILE={file}: {error.strerror}") from None


def _at_most(response: Any, most: int) -> bytes | None:
    body = bytearray()
    while piece := response.read(1 << 20):
        body += piece
        if len(body) > most:
            return None
    return bytes(body)


def _lower(reply: Reply, header: str) -> str:
    return reply.headers.get(header, "").lower()


def _check_encoding(problem: str, reply: Reply) -> None:
    encoding = _lower(reply, "Content-Encoding")
    # Buckets often label a stored .gz so. One that was compressed on its way has no ranges.
    is_stored = reply.status == 206 and reply.url.partition("?")[0].endswith((".gz", ".tgz"))
    if encoding not in ("", "identity") and not (is_stored and encoding in ("gzip", "x-gzip")):
        raise DataError(
            f"{problem}: the server sends it with the Content-Encoding {encoding!r:.40}, though "
            f"asked for the file's own bytes; {_COPY}"
        )


def _time_of(date: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, email.utils.parsedate_to_datetime(date).timestamp())
    return 0


def _pause_asked(reply: Reply) -> float:
    after = reply.headers.get("Retry-After", "")
    # The Hub states the seconds until its count of requests starts again.
    reset = re.search(r"\br=0\s*;\s*t=(\d+)", reply.headers.get("RateLimit", ""))
    if not after and reset:
        after = reset[1]
    seconds = float(after) if after.isdecimal() else _time_of(after) - time.time()
    return min(max(seconds, 0), _LONGEST_PAUSE_S)
