"""Opens Google Cloud Storage buckets, with the credentials that Google's libraries would find."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable
from typing import Any

from feedline.errors import (
    AccessError,
    DataError,
    FeedlineError,
    UnavailableError,
    needed,
    printable,
)
from feedline_server.storage.stores.base import first_set, is_on
from feedline_server.storage.stores.cloud import CloudStore

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# obstore reads these itself.
_KEY_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
)


class Bucket(CloudStore):
    """No tag counts as a digest: only some are MD5s, and nothing in a listing says which."""

    scheme, library_class, extra, prefix = "gs", "GCSStore", "gcs", "GOOGLE_"
    credentials = (
        "the worker's GOOGLE_APPLICATION_CREDENTIALS, its `gcloud auth application-default login` "
        "or its machine's service account (a public bucket takes GOOGLE_SKIP_SIGNATURE=true)"
    )
    stale_codes = ("AuthenticationRequired", "InvalidAuthentication")

    def settings(self) -> tuple[dict[str, Any], str | None]:
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        endpoint = emulator or os.environ.get("GOOGLE_BASE_URL")
        settings: dict[str, Any] = {"base_url": endpoint.rstrip("/")} if endpoint else {}
        # As in Google's libraries, an emulator is sent no credentials.
        if emulator or is_on("GOOGLE_SKIP_SIGNATURE"):
            # With no provider, obstore would still look for credentials.
            nobody = {"token": "", "expires_at": None}
            settings |= {"skip_signature": True, "credential_provider": lambda: nobody}
        elif not first_set(*_KEY_VARIABLES) and (file := _credentials_file()):
            settings["credential_provider"] = _provider_from(file)
        return settings, endpoint

    def own_explanation(self, problem: str, cause: str, dump: str) -> FeedlineError | None:
        if "NotPartial" not in dump and "MissingContentLength" not in dump:
            return None
        return DataError(
            f"{problem}: the store will not send a part of it, as with an object whose "
            "Content-Encoding is gzip; store it without that header"
        )


def _credentials_file() -> str | None:
    """Where Google's application default credentials are, unless they are the machine's."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    saved = os.path.join(folder, "application_default_credentials.json")
    return first_set("GOOGLE_APPLICATION_CREDENTIALS") or (saved if os.path.exists(saved) else None)


def _provider_from(file: str) -> Callable[[], dict[str, Any]]:
    """obstore by itself knows no federated or impersonated account."""
    auth, kinds, errors, transport = (
        needed(f"google.auth{module}", "gcs", "a file of Google credentials")
        for module in ("", ".credentials", ".exceptions", ".transport.requests")
    )

    def token() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(transport.Request())
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=datetime.timezone.utc)
        return {"token": credentials.token, "expires_at": expiry}

    problem = f"the worker has no Google credentials from {file}"
    try:
        # Not `auth.default`, which runs gcloud for seconds to learn a project that is not needed.
        found, _ = auth.load_credentials_from_file(file)
        credentials = kinds.with_scopes_if_required(found, [_SCOPE])
        token()  # Now, since within a request its error would be lost.
    except (errors.GoogleAuthError, OSError, ValueError) as error:
        cause = printable(str(error).strip())
        if isinstance(error, errors.TransportError) or getattr(error, "retryable", False):
            raise UnavailableError(f"{problem}: {cause}") from None
        raise AccessError(
            f"{problem}: {cause}. Check its GOOGLE_APPLICATION_CREDENTIALS, or run "
            "`gcloud auth application-default login` there"
        ) from None
    return token
