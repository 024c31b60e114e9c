"""The one mapping between errors and gRPC status codes. Retries go by code, never by text."""

from __future__ import annotations

import grpc

from feedline import errors
from feedline.v1 import worker_pb2
from feedline.wire.urls import redacted

_Code = grpc.StatusCode
_CODES: dict[type[errors.FeedlineError], grpc.StatusCode] = {
    errors.SpecError: _Code.INVALID_ARGUMENT,
    errors.DataChangedError: _Code.DATA_LOSS,
    errors.DataError: _Code.OUT_OF_RANGE,
    errors.AccessError: _Code.PERMISSION_DENIED,
    errors.JobError: _Code.FAILED_PRECONDITION,
    errors.RefusedError: _Code.ABORTED,
    errors.NotFoundError: _Code.NOT_FOUND,
    errors.LimitError: _Code.RESOURCE_EXHAUSTED,
    errors.UnavailableError: _Code.UNAVAILABLE,
    errors.FeedlineError: _Code.UNKNOWN,
}
_ERRORS = {code.value[0]: error for error, code in _CODES.items()} | {
    _Code.UNAUTHENTICATED.value[0]: errors.AccessError,
    # What gRPC itself reports when a connection breaks at an awkward moment.
    _Code.CANCELLED.value[0]: errors.UnavailableError,
    _Code.DEADLINE_EXCEEDED.value[0]: errors.UnavailableError,
    _Code.INTERNAL.value[0]: errors.UnavailableError,
}
# Details travel in a header, of which gRPC takes 8 KB, with up to 3 bytes for each of ours.
_DETAIL_BYTES = 2500


def code_of(error: BaseException) -> grpc.StatusCode:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), _Code.UNKNOWN)


def details_of(error: BaseException) -> str:
    known = isinstance(error, errors.FeedlineError)
    text = redacted(str(error)) if known else f"internal error in the server: {error!r}"
    return errors.printable_lines(text)


def for_abort(error: BaseException) -> tuple[grpc.StatusCode, str]:
    return code_of(error), details_of(error).encode()[:_DETAIL_BYTES].decode(errors="ignore")


def to_message(error: BaseException) -> worker_pb2.Error:
    return worker_pb2.Error(code=code_of(error).value[0], message=details_of(error))


def from_message(message: worker_pb2.Error) -> errors.FeedlineError:
    return _ERRORS.get(message.code, errors.FeedlineError)(message.message)


def from_rpc(error: grpc.RpcError) -> errors.FeedlineError:
    if error.code() == _Code.UNIMPLEMENTED:
        return errors.SpecError("that address is not a Feedline coordinator, or is an older one")
    return from_message(worker_pb2.Error(code=error.code().value[0], message=error.details() or ""))
