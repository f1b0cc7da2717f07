"""Scheduling activities with records in and out."""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError, is_cancelled_exception

from warmloop.records import names
from warmloop.records.base import Record
from warmloop.records.wire import R, decode, encode

# A crash is retried at once. The model activity chooses its own delay after a vendor's error.
_SOON = timedelta(milliseconds=200)


def now() -> float:
    return workflow.time()


async def wait(condition: Callable[[], bool], seconds: float, summary: str | None = None) -> bool:
    """Wait on a durable timer, and return whether the condition came true."""
    if not condition():
        with contextlib.suppress(TimeoutError):
            await workflow.wait_condition(condition, timeout=max(seconds, 0.001), timeout_summary=summary)
    return condition()


async def perform(
    name: str,
    argument: Record,
    result: type[R],
    *,
    timeout: float = 120,
    attempts: int = 5,
    heartbeat: float | None = None,
    local: bool = False,
    **options: Any,
) -> R:
    """Run an activity. Cancellation comes out as `asyncio.CancelledError`, like any other await."""
    if heartbeat and not local:
        options["heartbeat_timeout"] = timedelta(seconds=heartbeat)
    execute = workflow.execute_local_activity if local else workflow.execute_activity
    try:
        value = await execute(
            name,
            encode(argument),
            result_type=RawValue,
            start_to_close_timeout=timedelta(seconds=timeout),
            retry_policy=RetryPolicy(_SOON, maximum_interval=timedelta(seconds=2), maximum_attempts=attempts),
            **options,
        )
    except FailureError as error:
        if is_cancelled_exception(error):
            raise asyncio.CancelledError from error
        # A local activity's failure may come bare. Callers get one shape.
        raise (error.cause if isinstance(error, ActivityError) and error.cause else error) from None
    return decode(result, value)


async def perform_inline(name: str, argument: Record, result: type[R], **options: Any) -> R:
    """Run a local activity, and fetch its result by a regular one if a workflow task cannot carry it."""
    try:
        return await perform(name, argument, result, local=True, **options)
    except ApplicationError as error:
        if error.type != names.TOO_LARGE:
            raise
    return await perform(name, argument, result, **options)


def refuse(message: str, kind: str = names.BAD_INPUT) -> ApplicationError:
    return ApplicationError(message, type=kind, non_retryable=True)
