"""Opens containers of Azure Blob Storage, with the credentials that Azure's tools would find."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import urllib.parse
from pathlib import Path
from typing import Any, ClassVar

from feedline.errors import AccessError, FeedlineError, SpecError
from feedline_server.storage.stores.base import first_set, is_on
from feedline_server.storage.stores.cloud import CloudStore

_CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"
# obstore reads these itself.
_CREDENTIAL_VARIABLES = (
    *(f"AZURE_STORAGE_{name}_KEY" for name in ("ACCOUNT", "ACCESS", "MASTER", "SAS")),
    *("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_TOKEN", "AZURE_FEDERATED_TOKEN_FILE"),
    *("AZURE_CLIENT_ID", "AZURE_STORAGE_CLIENT_ID", "AZURE_CREDENTIAL_TYPE"),
    "AZURE_USE_AZURE_CLI",
)


class Container(CloudStore):
    """No tag is a digest, as Azure makes its ETags from the time of writing."""

    scheme, library_class, extra, prefix = "az", "AzureStore", "azure", "AZURE_"
    credentials = (
        "the worker's AZURE_ variables, its `az login` or its managed identity (a public "
        "container takes AZURE_SKIP_SIGNATURE=true)"
    )
    stale_codes = ("InvalidAuthenticationInfo", "ExpiredAuthenticationToken")
    forbidden_codes = ("AuthorizationPermissionMismatch", "AuthorizationResourceTypeMismatch")
    hides_absence = False
    remedies: ClassVar[dict[str, str]] = {
        "BlobArchived": "the blob is archived, so rehydrate it first",
        "BlobBeingRehydrated": "the blob is archived, so wait until it has been rehydrated",
        "PublicAccessNotPermitted": "unset the worker's AZURE_SKIP_SIGNATURE, and give credentials",
    }

    def settings(self) -> tuple[dict[str, Any], str | None]:
        if not re.fullmatch(r"\$?[a-z0-9-]+", self.name):
            raise SpecError(
                f"{self.name!r} is not the name of a container; write az://CONTAINER/PATH, and "
                "give the account in the worker's AZURE_STORAGE_ACCOUNT_NAME"
            )
        connection = os.environ.get(_CONNECTION)
        settings = _from_connection(connection) if connection else _from_variables()
        endpoint = settings.get("endpoint") or first_set("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
        return settings, endpoint

    def own_explanation(self, problem: str, cause: str, dump: str) -> FeedlineError | None:
        if "AzureCli" in dump:
            return AccessError(f"{problem}: {cause}; run `az login` on the worker's host")
        return None


def _from_variables() -> dict[str, Any]:
    if is_on("AZURE_STORAGE_USE_EMULATOR"):
        return {}
    # The second name here, and AZURE_STORAGE_KEY, are those of the `az` command.
    if not (account := first_set("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")):
        raise AccessError(
            f"az:// needs a storage account; set the worker's AZURE_STORAGE_ACCOUNT_NAME, or its "
            f"{_CONNECTION}"
        )
    settings: dict[str, Any] = {"account_name": account}
    if key := os.environ.get("AZURE_STORAGE_KEY"):
        settings["account_key"] = key
    elif not first_set(*_CREDENTIAL_VARIABLES) and _is_logged_in():
        settings["use_azure_cli"] = True
    return settings


def _is_logged_in() -> bool:
    folder = os.environ.get("AZURE_CONFIG_DIR") or os.path.expanduser("~/.azure")
    with contextlib.suppress(OSError, ValueError, AttributeError):
        profile = json.loads(Path(folder, "azureProfile.json").read_bytes())
        return bool(profile.get("subscriptions") and shutil.which("az"))
    return False


def _from_connection(text: str) -> dict[str, Any]:
    pairs = (each.strip().partition("=") for each in text.split(";"))
    stated = {name.lower(): value for name, _, value in pairs}
    if stated.get("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True}
    account, endpoint = stated.get("accountname"), stated.get("blobendpoint")
    key, signature = stated.get("accountkey"), stated.get("sharedaccesssignature")
    if not ((key and account) or (signature and (account or endpoint))):
        raise AccessError(  # It does not show the text, which is a secret.
            f"the worker's {_CONNECTION} needs AccountName and AccountKey, or BlobEndpoint and "
            "SharedAccessSignature; copy it again from the portal"
        )
    if not endpoint:
        suffix = stated.get("endpointsuffix", "core.windows.net")
        endpoint = f"{stated.get('defaultendpointsprotocol', 'https')}://{account}.blob.{suffix}"
    # Only a key's signatures have the account's name in them.
    account = account or urllib.parse.urlsplit(endpoint).netloc.partition(".")[0]
    secret = {"access_key": key} if key else {"sas_token": signature}
    return {
        "account_name": account,
        "endpoint": endpoint.rstrip("/"),
        # As a provider it comes before any other variable's credentials.
        "credential_provider": lambda: {**secret, "expires_at": None},
    }
