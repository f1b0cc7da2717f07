"""What every activity does beside its job: heartbeats, and getting large things into history."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from temporalio import activity
from temporalio.client import Client, RPCTimeoutOrCancelledError, WithStartWorkflowOperation, WorkflowHandle
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from warmloop.activities.history import Run
from warmloop.records import names
from warmloop.records.base import Record
from warmloop.records.transcript import Parcel, chunk, chunk_count
from warmloop.records.wire import encode


def this_run() -> Run:
    info = activity.info()
    return Run(
        activity.client(),
        info.workflow_id or "",
        info.workflow_run_id or "",
        info.workflow_type or "",
        info.task_queue,
    )


def own_handle() -> WorkflowHandle[Any, Any]:
    run = this_run()
    return run.client.get_workflow_handle(run.workflow_id, run_id=run.run_id)


@contextlib.contextmanager
def heartbeats(beat: Callable[[], None] = activity.heartbeat) -> Iterator[None]:
    """Beat from a timer, so that silent work stays alive and a quick call sends none."""
    info, loop = activity.info(), asyncio.get_running_loop()
    if info.is_local or not info.heartbeat_timeout:
        yield
        return
    interval = info.heartbeat_timeout.total_seconds() / 4

    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal timer
        timer = loop.call_later(interval, tick)
        beat()

    timer = loop.call_later(interval, tick)
    try:
        yield
    finally:
        timer.cancel()


async def upload(handle: WorkflowHandle[Any, Any], parcel_id: str, parcel: Parcel) -> None:
    """Put what no payload can hold into a run's history, as signals."""
    data = parcel.compact()
    for index in range(chunk_count(data)):
        await handle.signal(names.CHUNK, encode(chunk(parcel_id, data, index)))


@contextlib.contextmanager
def cancellable() -> Iterator[None]:
    """The SDK turns a cancelled update into an error of its own, which timeouts and Ctrl-C do not know."""
    try:
        yield
    except RPCTimeoutOrCancelledError as error:
        raise (error.__cause__ or error) from None


async def update_with_start(
    client: Client, name: str, argument: Record, start: WithStartWorkflowOperation[Any, Any]
) -> RawValue:
    try:
        answer: RawValue = await client.execute_update_with_start_workflow(
            name, encode(argument), start_workflow_operation=start, result_type=RawValue
        )
    except Exception:
        # The SDK leaves the same error in a future, which asyncio would report as never retrieved.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(start.workflow_handle(), 0.001)
        raise
    return answer


def too_large_for_inline() -> ApplicationError:
    return permanent("The result goes by a regular activity", names.TOO_LARGE)


def permanent(message: str, kind: str, *details: Any) -> ApplicationError:
    """Benign, so that the SDK logs no traceback for an error that the run reports by itself."""
    benign = ApplicationErrorCategory.BENIGN
    return ApplicationError(message, *details, type=kind, non_retryable=True, category=benign)
