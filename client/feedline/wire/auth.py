"""Credentials: what a caller presents, and what a server admits."""

from __future__ import annotations

import hmac
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import grpc

from feedline.errors import AccessError, SpecError

Role = Literal["trainer", "worker", "admin"]

_TOKEN_FLAGS = {"trainer": "--token", "worker": "--worker-token", "admin": "--admin-token"}
_ROLE_OF_COMMON_NAME = {b"feedline-worker": "worker", b"feedline-admin": "admin"}


@dataclass(frozen=True)
class Tls:
    """The certificates with which a `Loader` or an `Admin` connects over TLS.

    Each argument is the path of a PEM file, which is read when the connection is made.

    Examples:
        >>> tls = fl.Tls(ca="ca.pem")
        >>> mutual = fl.Tls(ca="ca.pem", cert="trainer.pem", key="trainer.key")
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"))
        >>> loader = fl.Loader(pipeline, 32, address="127.0.0.1:7460", tls=mutual)

    Args:
        ca: The certificate of the authority that signed the server's. The default is gRPC's
            list of public authorities.
        cert: This side's certificate, for a server that requires mutual TLS. It needs `key`.
        key: The private key of `cert`.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise SpecError("a TLS certificate and its key must be given together")

    @classmethod
    def from_environment(cls) -> Tls | None:
        """Reads the paths from `FEEDLINE_TLS_CA`, `FEEDLINE_TLS_CERT` and `FEEDLINE_TLS_KEY`.

        It returns `None` if none of them is set.
        """
        paths = [os.environ.get(f"FEEDLINE_TLS_{name}") or None for name in ("CA", "CERT", "KEY")]
        return cls(*paths) if any(paths) else None


def _pem(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise SpecError(f"cannot read the TLS file {path}: {error.strerror}") from None


def _clean(token: str) -> str:
    # A token from a file or a secret often ends in a line break.
    token = token.strip() if isinstance(token, str) else ""
    if not (token and token.isascii() and token.isprintable()):
        raise SpecError("a token must be printable ASCII")
    return token


@dataclass(frozen=True)
class Credentials:
    """What a caller presents."""

    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {_clean(self.token)}"),) if self.token else ()

    def for_channel(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        tls = self.tls
        return grpc.ssl_channel_credentials(_pem(tls.ca), _pem(tls.key), _pem(tls.cert))


@dataclass(frozen=True)
class Gate:
    """What a server admits. With no credential set, all; with any, each role needs its own.

    Under mutual TLS a role with no token goes by the certificate: the common names
    "feedline-worker" and "feedline-admin" have those roles, and any certificate is a trainer's.
    """

    tokens: Mapping[Role, str] = field(default_factory=dict, repr=False)
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if len({_clean(token) for token in self.tokens.values()}) < len(self.tokens):
            raise SpecError("--token, --worker-token and --admin-token must all differ")
        if self.tls and not self.tls.cert:
            raise SpecError("a server needs --tls-cert and --tls-key beside --tls-ca")

    @property
    def mutual_tls(self) -> bool:
        return self.tls is not None and self.tls.ca is not None

    @property
    def guarded(self) -> bool:
        return bool(self.tokens) or self.mutual_tls

    def for_server(self) -> grpc.ServerCredentials | None:
        if self.tls is None:
            return None
        pair = (_pem(self.tls.key) or b"", _pem(self.tls.cert) or b"")
        return grpc.ssl_server_credentials([pair], _pem(self.tls.ca), self.mutual_tls)

    def admit(self, role: Role, context: Any) -> None:
        """Raises unless the call with this gRPC context has the role's credential."""
        if role in self.tokens:
            given = dict(context.invocation_metadata()).get("authorization", "")
            if not hmac.compare_digest(
                given.encode(), f"Bearer {_clean(self.tokens[role])}".encode()
            ):
                problem = "the token given is not" if given else "no token was given; pass"
                raise AccessError(f"{problem} the server's {role} token ({_TOKEN_FLAGS[role]})")
        elif self.mutual_tls:
            names = context.auth_context().get("x509_common_name", ())
            if role != "trainer" and role not in map(_ROLE_OF_COMMON_NAME.get, names):
                raise AccessError(f"this needs a certificate with the common name feedline-{role}")
        elif self.guarded:
            raise AccessError(
                f"this server admits no {role}: it was started without {_TOKEN_FLAGS[role]}"
            )
