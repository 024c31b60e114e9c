"""Opens S3 buckets, with the credentials that the AWS tools would find."""

from __future__ import annotations

import datetime
import os
import re
from typing import Any, ClassVar

from feedline.errors import AccessError, FeedlineError, UnavailableError, needed, printable
from feedline_server.storage.stores.base import first_set, is_on
from feedline_server.storage.stores.cloud import CloudStore

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# obstore asks again 5 minutes before this ends, and boto3's have at least 10 minutes left.
_KEPT_FOR = datetime.timedelta(minutes=10)


class Bucket(CloudStore):
    scheme, library_class, extra, prefix = "s3", "S3Store", "s3", "AWS_"
    credentials = "the worker's AWS_ variables or its profile"
    authority_variable = "AWS_CA_BUNDLE"
    stale_codes = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId")
    remedies: ClassVar[dict[str, str]] = {
        "InvalidObjectState": "the object is archived, so restore it first",
        "RequestTimeTooSkewed": "set the clock of the worker's host",
    }

    def settings(self) -> tuple[dict[str, Any], str | None]:
        settings = _settings()
        return settings, settings.get("endpoint") or _endpoint()

    def is_digest(self, tag: str) -> bool:
        """An MD5, or that of the parts of an upload."""
        return bool(re.fullmatch(r"[0-9a-fA-F]{32,}(-\d+)?", tag))

    def own_explanation(self, problem: str, cause: str, dump: str) -> FeedlineError | None:
        region = re.search(r"<Region>([\w-]+)<", cause)
        if not (region or "BareRedirect" in dump):
            return None
        remedy = "set the worker's AWS_REGION" + (f" to {region[1]}" if region else "")
        return AccessError(f"{problem}: the bucket is in another region; {remedy}")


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
    return first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
