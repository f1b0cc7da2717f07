"""Reaching Temporal, and putting its errors in warmloop's terms."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from temporalio.client import Client, WorkflowFailureError, WorkflowUpdateFailedError
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError, CancelledError, FailureError
from temporalio.service import GrpcCompression, RPCError, RPCStatusCode

from warmloop import server
from warmloop.activities.runtime import cancellable
from warmloop.errors import (
    ConfigError,
    Rejected,
    RunCancelled,
    RunFailed,
    RunNotFound,
    ServerUnavailable,
    WarmloopError,
)
from warmloop.logs import scrub
from warmloop.records import names

CONNECT_TIMEOUT = 15


async def connect(
    codec: PayloadCodec | DataConverter | None, options: dict[str, Any]
) -> tuple[Client, str | None]:
    """By Temporal's own settings, or else to the embedded server. Also returns that server's UI."""
    try:
        settings: dict[str, Any] = {**ClientConfig.load_client_connect_config(), **options}
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigError(f"Temporal's connection settings are not valid: {scrub(str(error))}") from None
    if isinstance(codec, PayloadCodec):
        # Failures may quote a prompt, so their text is encoded too.
        codec = dataclasses.replace(
            DataConverter.default,
            payload_codec=codec,
            failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
        )
    if codec is not None:
        if not isinstance(codec, DataConverter):
            raise ConfigError(f"A codec is a PayloadCodec or a DataConverter, not {type(codec).__name__}")
        settings["data_converter"] = codec
    ui_url = None
    if not settings.get("target_host"):
        if (
            settings.get("api_key")
            or settings.get("tls")
            or settings.get("namespace", "default") != "default"
        ):
            raise ConfigError("A Temporal namespace, key or certificate is set, but no TEMPORAL_ADDRESS")
        embedded = await server.ensure()
        settings["target_host"], ui_url = embedded.address, embedded.ui_url
    if settings["target_host"].startswith(("127.", "localhost:", "[::1]")):
        settings.setdefault("grpc_compression", GrpcCompression.NONE)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            return await Client.connect(**settings), ui_url
    except (RuntimeError, ValueError, TimeoutError) as error:
        why = "the connection was refused" if "ConnectionRefused" in str(error) else str(error) or "no answer"
        raise ServerUnavailable(f"Cannot reach Temporal at {settings['target_host']}: {scrub(why)}") from None


@contextlib.contextmanager
def translated(id: str) -> Iterator[None]:
    try:
        with cancellable():
            yield
    except (WorkflowFailureError, WorkflowUpdateFailedError) as error:
        raise _failure(id, error.cause, update=isinstance(error, WorkflowUpdateFailedError)) from None
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND and "amespace" not in error.message:
            closed = "already completed" in error.message
            raise (
                Rejected(f"Run {id} has ended") if closed else RunNotFound(f"There is no run {id}")
            ) from None
        down = error.status in (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED)
        raise (ServerUnavailable if down else WarmloopError)(
            f"Temporal said: {scrub(error.message)}"
        ) from None


def _failure(id: str, cause: BaseException, *, update: bool) -> WarmloopError:
    message = cause.message if isinstance(cause, FailureError) else str(cause)
    kind = (cause.type if isinstance(cause, ApplicationError) else None) or type(cause).__name__
    if isinstance(cause, CancelledError) or kind == names.CANCELLED:
        return RunCancelled(f"Run {id} was cancelled", id=id, kind=names.CANCELLED)
    if update and kind == names.BAD_INPUT:
        return Rejected(message)
    return RunFailed(f"Run {id} failed: {message}", id=id, kind=kind)
