"""What S3, Google Cloud Storage and Azure share, as obstore reaches all three."""

from __future__ import annotations

import abc
import contextlib
import datetime
import errno
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from feedline.errors import (
    AccessError,
    DataError,
    FeedlineError,
    UnavailableError,
    needed,
    printable,
)
from feedline.wire.urls import redacted
from feedline_server.storage.stores.base import (
    REQUESTS_AT_ONCE,
    DeniedError,
    Listing,
    Stat,
    Store,
    is_on,
)

# obstore reads these from variables, but only if it is given no client option at all.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "http1_only", "http2_only"),
    *("http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle"),
    *("pool_idle_timeout", "pool_max_idle_per_host", "proxy_ca_certificate", "proxy_excludes"),
    *("proxy_url", "randomize_addresses", "read_timeout", "timeout", "user_agent"),
)
# Brief, as the Loader retries a whole step for as long as its timeout allows.
_RETRIES = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=10)}
# Every other status from 400 to 499 is a refusal that asking again will not mend.
_PASSING_STATUSES = (408, 409, 416, 429, 499)
_PASSING_CODES = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException")
# The code of a refusal that comes from what gives the credentials, and not from the store.
_NO_CREDENTIALS = "NoCredentials"
# An upload has at most 10,000 parts, each but the last of 5 MiB or more.
_MOST_PARTS, _PART_BYTES = 10_000, 8 << 20
_Result = TypeVar("_Result")


class CloudStore(Store):
    """A subclass finds the credentials, and says what its store's codes mean."""

    # The name of obstore's class, Feedline's extra, and the start of the variables' names.
    library_class: ClassVar[str]
    extra: ClassVar[str]
    prefix: ClassVar[str]
    # Where the credentials come from, as a message names it.
    credentials: ClassVar[str]
    # The variable that names a private authority's certificates.
    authority_variable: ClassVar[str] = "SSL_CERT_FILE"
    # The store's codes for credentials that newer ones may have replaced.
    stale_codes: ClassVar[tuple[str, ...]]
    # Its codes for good credentials that lack a right.
    forbidden_codes: ClassVar[tuple[str, ...]] = ("AccessDenied",)
    # Whether it gives those for a missing object too, to those who may not list.
    hides_absence: ClassVar[bool] = True
    # For its other codes.
    remedies: ClassVar[dict[str, str]] = {}

    def __init__(self, name: str, check: Callable[[str], object]) -> None:
        super().__init__(name, check)
        self._store: Any = None
        self._opening = threading.Lock()

    @abc.abstractmethod
    def settings(self) -> tuple[dict[str, Any], str | None]:
        """Arguments for obstore's class, and the endpoint unless it is the usual one."""

    def is_digest(self, tag: str) -> bool:
        return False

    def stat(self, url: str) -> Stat:
        def head(store: Any, key: str) -> Stat:
            if not key:  # The store would answer for the bucket.
                raise FileNotFoundError
            return self._stat_of(store.head(key))

        try:
            return self._request("read", url, head)
        except DeniedError as error:
            if error.code:
                raise
        # Only the answer to a GET has the reason, which may lead to new credentials.
        with contextlib.suppress(UnavailableError):  # An empty object has no first byte.
            return self.get(url, 0, 1)[1]
        return self._request("read", url, head)

    def listing(self, folder: str) -> Listing:
        # The library follows the pages.
        key, listing = self._request(
            "list", folder, lambda store, key: (key, store.list_with_delimiter(key or None))
        )
        folders = [os.path.basename(prefix) for prefix in listing["common_prefixes"]]
        # A console makes a folder as an empty object with the folder's name.
        files = [each for each in listing["objects"] if each["path"] != key]
        return folders, {os.path.basename(each["path"]): self._stat_of(each) for each in files}

    def get(self, url: str, start: int, stop: int) -> tuple[Any, Stat]:
        def get(store: Any, key: str) -> tuple[Any, Stat]:
            result = store.get(key, options={"range": (start, stop)})
            stat = self._stat_of(result.meta)
            return result.bytes(), stat

        return self._request("read", url, get)

    def put(self, url: str, file: Path) -> None:
        size = file.stat().st_size
        part = max(_PART_BYTES, -(-size // _MOST_PARTS))
        options = {"use_multipart": size > part, "chunk_size": part}
        self._request("write", url, lambda store, key: store.put(key, file, **options))

    def delete(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request("delete", url, lambda store, key: store.delete(key))

    def _stat_of(self, meta: Any) -> Stat:
        tag = (meta["e_tag"] or "").strip('"')
        return Stat(meta["size"], tag, self.is_digest(tag), int(meta["last_modified"].timestamp()))

    def _request(self, verb: str, url: str, call: Callable[[Any, str], _Result]) -> _Result:
        """Calls with obstore's store and the key, and again if the credentials were stale."""
        key = "/".join(part for part in url.split("/")[3:] if part not in ("", "."))
        errors = self._library("exceptions")

        def attempt(store: Any) -> _Result:
            try:
                return call(store, key)
            except (FileNotFoundError, errors.NotFoundError):
                raise FileNotFoundError(errno.ENOENT, "No such object", url) from None
            except (errors.BaseError, ValueError) as error:
                raise self._explanation(verb, url, error) from None

        store = self._other_than(None)
        try:
            return attempt(store)
        except DeniedError as error:
            if error.code not in (*self.stale_codes, _NO_CREDENTIALS):
                raise
        return attempt(self._other_than(store))

    def _other_than(self, stale: Any) -> Any:
        with self._opening:  # The requests that fail together share one renewal.
            if self._store is stale:
                self._store = self._open()
            return self._store

    def _library(self, module: str) -> Any:
        return needed(f"obstore.{module}", self.extra, f"a path in {self.scheme}://")

    def _open(self) -> Any:
        make, options = getattr(self._library("store"), self.library_class), self._client_options()
        settings, endpoint = self.settings()
        switch = f"{self.prefix}ALLOW_HTTP"
        # The library would panic at its first request.
        if endpoint and not re.fullmatch(r"https?://[!-.0-~][!-~]*", endpoint, re.IGNORECASE):
            raise AccessError(
                f"the worker's endpoint for {self.scheme}:// is {redacted(endpoint)!r}; it must be "
                "an address that starts with https:// or http://"
            )
        if (endpoint or "").lower().startswith("http:") and not is_on(switch, "true"):
            raise AccessError(
                f"the worker's {switch} forbids the endpoint {endpoint}; use https, or unset it"
            )
        try:
            return make(self.name, retry_config=_RETRIES, client_options=options, **settings)
        except (self._library("exceptions").BaseError, ValueError) as error:
            explanation = self._explanation("open", f"{self.scheme}://{self.name}", error)
            if isinstance(explanation, UnavailableError):  # No request has been made.
                explanation = AccessError(f"{explanation}; check {self.credentials}")
            raise explanation from None

    def _client_options(self) -> dict[str, object]:
        options: dict[str, object] = {
            "allow_http": True,
            # A request may open a connection and then use one that fell idle. Both would be kept.
            "pool_max_idle_per_host": str(REQUESTS_AT_ONCE),
            # Only silence ends a request. By default the library gives a whole object 30 s.
            "timeout": "1day",
            "read_timeout": "30s",
        }
        given = {name: os.environ.get(self.prefix + name.upper()) for name in _CLIENT_OPTIONS}
        options |= {name: value for name, value in given.items() if value}
        if bundle := os.environ.get(self.authority_variable):
            try:
                options["root_certificate"] = Path(bundle).read_bytes()
            except OSError as error:
                raise AccessError(
                    f"cannot read {self.authority_variable}={bundle}: {error.strerror}"
                ) from None
        return options

    def own_explanation(self, problem: str, cause: str, dump: str) -> FeedlineError | None:
        """For a fault that only this store has."""
        return None

    def _explanation(self, verb: str, url: str, error: Exception) -> FeedlineError:
        """Most faults have no type of their own, only the server's reply or the library's dump."""
        # Azure's signatures are in the query of each request.
        summary, _, dump = redacted(str(error)).partition("\n\nDebug source:")
        cause, problem = printable(summary.strip()), f"cannot {verb} {url}"
        errors = self._library("exceptions")
        if isinstance(error, errors.InvalidPathError):
            return DataError(
                f"{problem}: {cause}. No key in a folder may have a control character or an empty "
                "part; rename or delete that one"
            )
        if "InvalidCertificate" in dump or "root_certificate" in cause:
            why = re.search(r"InvalidCertificate\(\s*(\w+)", dump)
            return AccessError(
                f"{problem}: the server's certificate is not accepted "
                f"({why[1] if why else cause}); the worker's {self.authority_variable} must name "
                "a PEM file with its authority"
            )
        if own := self.own_explanation(problem, cause, dump):
            return own
        if re.search(r"<Code>(NoSuchBucket|ContainerNotFound)<", cause):
            return DataError(f"{problem}: the store has no bucket {self.name!r}")
        if isinstance(error, ValueError) or "404 Not Found" in cause:
            return DataError(f"{problem}: {cause}")
        if isinstance(error, errors.UnauthenticatedError) and "status code" not in cause:
            return DeniedError(f"{problem}: {cause}", _NO_CREDENTIALS)  # The provider has raised.
        if denial := self._denial(problem, cause, verb == "list" or self.hides_absence):
            return denial
        reasons = re.findall(r'(?:message|error): "([^"]+)"', dump)
        cause += "".join(f" ({each})" for each in reasons[-1:])
        if "token request" in cause.lower():
            cause += f". If this lasts, check {self.credentials}"
        return UnavailableError(f"{problem}: {cause}")

    def _denial(self, problem: str, cause: str, may_lack_right: bool) -> DeniedError | None:
        answer = re.search(r"status code: ((4\d\d)[\w ]*)", cause)
        code, message = (
            found[1] if (found := re.search(f"<{tag}>([^<]*)<", cause)) else ""
            for tag in ("Code", "Message")
        )
        if answer is None or code in _PASSING_CODES:
            return None
        if int(answer[2]) in _PASSING_STATUSES and code not in self.remedies:
            return None
        if "token request" in cause.lower():
            return DeniedError(f"{problem}: {cause}; check {self.credentials}", _NO_CREDENTIALS)
        remedy = self.remedies.get(code, f"check {self.credentials}")
        if code in self.stale_codes:
            remedy = f"renew or correct the credentials in {self.credentials}"
        elif code in self.forbidden_codes:
            remedy = f"allow it for the credentials in {self.credentials}"
        said = f"{code or answer[1].strip()}{f' ({message})' if message else ''}"
        lacks_right = may_lack_right and code in (*self.forbidden_codes, "")
        return DeniedError(f"{problem}: the store answers {said}; {remedy}", code, lacks_right)
