"""Opens S3 buckets through obstore, and tells its passing faults from those that need a remedy."""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.errors import (
    AccessError,
    DataError,
    FeedlineError,
    UnavailableError,
    needed,
    printable,
)

REQUESTS_AT_ONCE = 64


def open_bucket(name: str) -> Any:
    """Credentials, region and endpoint come from the usual AWS_ variables."""
    # Brief, as the Loader retries a whole step for as long as its timeout allows.
    retries = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=10)}
    options: dict[str, object] = {
        "allow_http": True,
        # A request may open a connection and then use one that fell idle. Both would be kept.
        "pool_max_idle_per_host": str(REQUESTS_AT_ONCE),
        # Only silence ends a request. By default the library gives a whole object 30 s.
        "timeout": os.environ.get("AWS_TIMEOUT") or "1day",
        "read_timeout": os.environ.get("AWS_READ_TIMEOUT") or "30s",
    }
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise AccessError(f"cannot read AWS_CA_BUNDLE={bundle}: {error.strerror}") from None
    store = needed("obstore.store", "s3", "an s3:// path")
    return store.S3Store(name, retry_config=retries, client_options=options)


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Around a request."""
    errors = needed("obstore.exceptions", "s3", "an s3:// path")
    try:
        yield
    except (FileNotFoundError, errors.NotFoundError):
        raise FileNotFoundError(errno.ENOENT, "No such object", path) from None
    except (errors.BaseError, ValueError) as error:
        raise _explanation(path, error, errors) from None


def _explanation(path: str, error: Exception, errors: Any) -> FeedlineError:
    """Most faults have no type of their own, only the server's reply or the library's dump."""
    summary, _, dump = str(error).partition("\n\nDebug source:")
    cause, problem = printable(summary.strip()), f"cannot read {path}"
    if isinstance(error, errors.InvalidPathError):
        return DataError(
            f"{problem}: {cause}. No key in a folder may have a control character or an empty "
            "part; rename or delete that one"
        )
    denied = isinstance(error, errors.PermissionDeniedError | errors.UnauthenticatedError)
    if denied or "403 Forbidden" in cause:
        return AccessError(f"{path}: access is denied; check the worker's AWS_ variables")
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
    reasons = re.findall(r'(?:message|error): "([^"]+)"', dump)
    return UnavailableError(f"{problem}: {cause}" + "".join(f" ({each})" for each in reasons[-1:]))
