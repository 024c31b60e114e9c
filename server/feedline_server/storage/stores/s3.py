"""Opens S3 buckets through obstore, with the credentials that the AWS tools would find."""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from feedline.errors import (
    AccessError,
    DataError,
    FeedlineError,
    UnavailableError,
    needed,
    printable,
)
from feedline_server.storage.stores.base import REQUESTS_AT_ONCE, DeniedError, Stat, Store

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# obstore asks again 5 minutes before this ends, and boto3's have at least 10 minutes left.
_KEPT_FOR = datetime.timedelta(minutes=10)


def is_on(variable: str, default: str = "") -> bool:
    return (os.environ.get(variable) or default).lower() in ("1", "true", "on", "yes", "y")


def _settings() -> dict[str, Any]:
    """Arguments for obstore, which by itself knows keys in variables and roles, but no profile."""
    if os.environ.get("AWS_ACCESS_KEY_ID") or is_on("AWS_SKIP_SIGNATURE"):
        return {}
    profile = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
    allows_role = not profile and not is_on("AWS_EC2_METADATA_DISABLED")
    files = (os.path.expanduser(os.environ.get(name) or path) for name, path in _FILES.items())
    if allows_role and not any(map(os.path.exists, files)):
        return {}
    return _from_profile(profile, allows_role)


def _from_profile(name: str | None, allows_role: bool) -> dict[str, Any]:
    providers, sessions, errors = (
        needed(module, "s3", "an AWS profile")
        for module in ("obstore.auth.boto3", "botocore.session", "botocore.exceptions")
    )
    problem = f"the worker has no credentials from the AWS profile {name or 'default'!r}"
    try:
        session = sessions.Session(profile=name)
        place = _place_in(session.get_scoped_config(), session.full_config)
        if session.get_credentials() is None:
            if allows_role:  # boto3 tries the machine's role only once, for a second.
                return place
            raise AccessError(
                f"{problem}; set its AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_SKIP_SIGNATURE=true for a public bucket"
            )
        provider = providers.Boto3CredentialProvider(session, ttl=_KEPT_FOR)
        provider()  # Now, since within a request its error would be lost.
    except (errors.ConnectionError, errors.HTTPClientError) as error:
        raise UnavailableError(f"{problem}: {printable(str(error))}") from None
    except (errors.BotoCoreError, errors.ClientError, OSError, RuntimeError, ValueError) as error:
        raise AccessError(
            f"{problem}: {printable(str(error).strip())}. Check its AWS_PROFILE, and for SSO run "
            "`aws sso login` there"
        ) from None
    return {**place, "credential_provider": provider}


def _place_in(profile: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The profile's region and endpoint, where no variable sets them."""
    service = config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    found = {}
    if not any(map(os.environ.get, ("AWS_REGION", "AWS_DEFAULT_REGION"))):
        found["region"] = profile.get("region")
    if _endpoint() is None:
        found["endpoint"] = service.get("endpoint_url") or profile.get("endpoint_url")
    return {name: value for name, value in found.items() if value}


def _endpoint() -> str | None:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), None)


# obstore reads these as AWS_ variables, but only if it is given no client option at all.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "http1_only", "http2_only"),
    *("http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle"),
    *("pool_idle_timeout", "pool_max_idle_per_host", "proxy_ca_certificate", "proxy_excludes"),
    *("proxy_url", "randomize_addresses", "read_timeout", "timeout", "user_agent"),
)
# The store's codes for credentials that newer ones may have replaced.
_STALE = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId")
_REMEDIES = {
    **dict.fromkeys(_STALE, "renew the worker's credentials, in its AWS_ variables or its profile"),
    "InvalidObjectState": "the object is archived, so restore it first",
    "RequestTimeTooSkewed": "set the clock of the worker's host",
    "AccessDenied": "allow it for the credentials in the worker's AWS_ variables or its profile",
}
# Every other status from 400 to 499 is a refusal that asking again will not mend.
_PASSING_STATUSES = (408, 409, 416, 429, 499)
_PASSING_CODES = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException")
_Result = TypeVar("_Result")


class Bucket(Store):
    scheme = "s3"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._store: Any = None
        self._opening = threading.Lock()

    def stat(self, url: str) -> Stat:
        try:
            return _stat_of(self._request(url, lambda store, key: store.head(key)))
        except DeniedError as error:
            if error.code:
                raise
        # Only the answer to a GET has the reason, which may lead to new credentials.
        with contextlib.suppress(UnavailableError):  # An empty object has no first byte.
            return self.get(url, 0, 1)[1]
        return _stat_of(self._request(url, lambda store, key: store.head(key)))

    def listing(self, folder: str) -> tuple[list[str], dict[str, Stat]]:
        # The library follows the pages.
        key, listing = self._request(
            folder, lambda store, key: (key, store.list_with_delimiter(key or None))
        )
        folders = [os.path.basename(prefix) for prefix in listing["common_prefixes"]]
        # A console makes a folder as an empty object with the folder's name.
        files = [each for each in listing["objects"] if each["path"] != key]
        return folders, {os.path.basename(each["path"]): _stat_of(each) for each in files}

    def get(self, url: str, start: int, stop: int) -> tuple[Any, Stat]:
        def get(store: Any, key: str) -> tuple[Any, Stat]:
            result = store.get(key, options={"range": (start, stop)})
            stat = _stat_of(result.meta)
            return result.bytes(), stat

        return self._request(url, get)

    def put(self, url: str, file: Path) -> None:
        self._request(url, lambda store, key: store.put(key, file))

    def delete(self, url: str) -> None:
        self._request(url, lambda store, key: store.delete(key))

    def _request(self, url: str, call: Callable[[Any, str], _Result]) -> _Result:
        """Calls with obstore's store and the key, and again if the credentials were stale."""
        key = "/".join(part for part in url.split("/")[3:] if part not in ("", "."))
        store = self._other_than(None)
        try:
            return _explained(url, lambda store: call(store, key), store)
        except DeniedError as error:
            if error.code not in _STALE:
                raise
        return _explained(url, lambda store: call(store, key), self._other_than(store))

    def _other_than(self, stale: Any) -> Any:
        with self._opening:  # The requests that fail together share one renewal.
            if self._store is stale:
                self._store = _open(self.name)
            return self._store


def _stat_of(meta: Any) -> Stat:
    tag = (meta["e_tag"] or "").strip('"')
    # An MD5, or that of the parts of an upload.
    is_digest = bool(re.fullmatch(r"[0-9a-fA-F]{32,}(-\d+)?", tag))
    return Stat(meta["size"], tag, is_digest, int(meta["last_modified"].timestamp()))


def _open(name: str) -> Any:
    library = needed("obstore.store", "s3", "an s3:// path")
    # Brief, as the Loader retries a whole step for as long as its timeout allows.
    retries = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=10)}
    options: dict[str, object] = {
        "allow_http": True,
        # A request may open a connection and then use one that fell idle. Both would be kept.
        "pool_max_idle_per_host": str(REQUESTS_AT_ONCE),
        # Only silence ends a request. By default the library gives a whole object 30 s.
        "timeout": "1day",
        "read_timeout": "30s",
    }
    options |= {o: value for o in _CLIENT_OPTIONS if (value := os.environ.get(f"AWS_{o.upper()}"))}
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise AccessError(f"cannot read AWS_CA_BUNDLE={bundle}: {error.strerror}") from None
    settings = _settings()
    endpoint = settings.get("endpoint") or _endpoint() or ""
    if endpoint.lower().startswith("http:") and not is_on("AWS_ALLOW_HTTP", "true"):
        raise AccessError(
            f"the worker's AWS_ALLOW_HTTP forbids the endpoint {endpoint}; use https, or unset it"
        )
    try:
        return library.S3Store(name, retry_config=retries, client_options=options, **settings)
    except (_errors().BaseError, ValueError) as error:
        explanation = _explanation(f"s3://{name}", error)
        if isinstance(explanation, UnavailableError):  # No request has been made.
            explanation = AccessError(f"{explanation}; check the worker's AWS_ variables")
        raise explanation from None


def _errors() -> Any:
    return needed("obstore.exceptions", "s3", "an s3:// path")


def _explained(path: str, call: Callable[[Any], _Result], store: Any) -> _Result:
    errors = _errors()
    try:
        return call(store)
    except (FileNotFoundError, errors.NotFoundError):
        raise FileNotFoundError(errno.ENOENT, "No such object", path) from None
    except (errors.BaseError, ValueError) as error:
        raise _explanation(path, error) from None


def _explanation(path: str, error: Exception) -> FeedlineError:
    """Most faults have no type of their own, only the server's reply or the library's dump."""
    summary, _, dump = str(error).partition("\n\nDebug source:")
    cause, problem = printable(summary.strip()), f"cannot read {path}"
    if isinstance(error, _errors().InvalidPathError):
        return DataError(
            f"{problem}: {cause}. No key in a folder may have a control character or an empty "
            "part; rename or delete that one"
        )
    if "InvalidCertificate" in dump or "root_certificate" in cause:
        why = re.search(r"InvalidCertificate\(\s*(\w+)", dump)
        return AccessError(
            f"{problem}: the server's certificate is not accepted ({why[1] if why else cause}); "
            "the worker's AWS_CA_BUNDLE must name a PEM file with its authority"
        )
    region = re.search(r"<Region>([\w-]+)<", cause)
    if region or "BareRedirect" in dump:
        remedy = "set the worker's AWS_REGION" + (f" to {region[1]}" if region else "")
        return AccessError(f"{problem}: the bucket is in another region; {remedy}")
    if isinstance(error, ValueError) or "404 Not Found" in cause:
        return DataError(f"{problem}: {cause}")
    if isinstance(error, _errors().UnauthenticatedError) and "status code" not in cause:
        return DeniedError(f"{problem}: {cause}", _STALE[0])  # The provider has raised.
    if denial := _denial(problem, cause):
        return denial
    reasons = re.findall(r'(?:message|error): "([^"]+)"', dump)
    return UnavailableError(f"{problem}: {cause}" + "".join(f" ({each})" for each in reasons[-1:]))


def _denial(problem: str, cause: str) -> DeniedError | None:
    answer = re.search(r"status code: ((4\d\d)[\w ]*)", cause)
    code, message = (
        found[1] if (found := re.search(f"<{tag}>([^<]*)<", cause)) else ""
        for tag in ("Code", "Message")
    )
    if answer is None or int(answer[2]) in _PASSING_STATUSES or code in _PASSING_CODES:
        return None
    remedy = _REMEDIES.get(code, "check the worker's AWS_ variables or its profile")
    said = f"{code or answer[1].strip()}{f' ({message})' if message else ''}"
    return DeniedError(
        f"{problem}: the store answers {said}; {remedy}", code, code in ("AccessDenied", "")
    )
