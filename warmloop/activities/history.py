"""Reading warmloop's records out of a run's history. It needs no worker and no user code."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from pydantic import ValidationError
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowHistoryEventFilterType
from temporalio.common import RawValue
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    SerializationContext,
    WorkflowSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode

from warmloop.errors import WarmloopError
from warmloop.records import names
from warmloop.records.base import explain
from warmloop.records.run import Checkpoint, Submission
from warmloop.records.wire import R, decode

START = "start"
CHILD = "child"

# In batches of events. The end that a worker lacks is usually a step or two.
FIRST_PAGE, LARGEST_PAGE = 16, 1_000


class Unreadable(WarmloopError):
    """A payload is not the record that it should be."""


def read(kind: type[R], value: RawValue) -> R:
    try:
        return decode(kind, value)
    except ValueError as error:
        why = explain(error) if isinstance(error, ValidationError) else "it is not JSON"
        raise Unreadable(
            f"A {kind.__name__} cannot be read ({why}). It may need a codec, or a later release of warmloop"
        ) from None


@dataclass(frozen=True, slots=True)
class Sealed:
    """A payload, decoded only if someone asks."""

    payload: Payload
    converter: DataConverter
    context: SerializationContext

    async def read(self, kind: type[R]) -> R:
        (value,) = await self.converter.with_context(self.context).decode([self.payload], [RawValue])
        return read(kind, value)


@dataclass(frozen=True, slots=True)
class Item:
    """An input as it was recorded, or a result together with its input."""

    name: str
    """An activity, signal or update of `records.names`, or `START` or `CHILD`."""
    time: float
    event_id: int
    """Of the input, so that it pairs the two items of one call."""
    input: Sealed | None = None
    result: Sealed | None = None
    workflow_id: str = ""
    run_id: str = ""
    """With `workflow_id`, the first run of a child."""
    failure: Callable[[], Awaitable[BaseException]] | None = None
    """Decodes the error of an activity that failed for good."""


@dataclass(frozen=True, slots=True)
class Run:
    client: Client
    workflow_id: str
    run_id: str
    workflow_type: str
    task_queue: str

    @classmethod
    async def find(cls, client: Client, workflow_id: str, run_id: str | None = None) -> "Run":
        found = await client.get_workflow_handle(workflow_id, run_id=run_id).describe()
        return cls(client, workflow_id, found.run_id, found.workflow_type, found.task_queue)

    async def forwards(self, *, follow: bool = False) -> AsyncIterator[Item]:
        """Oldest first. With `follow`, it waits for new events until the run closes."""
        reader = _Reader(self)
        handle = self.client.get_workflow_handle(self.workflow_id, run_id=self.run_id)
        async for event in handle.fetch_history_events(wait_new_event=follow, page_size=LARGEST_PAGE):
            for item in reader.feed(event):
                yield item

    async def next_run(self) -> "Run | None":
        """The run that this closed one continued as."""
        handle = self.client.get_workflow_handle(self.workflow_id, run_id=self.run_id)
        async for event in handle.fetch_history_events(
            event_filter_type=WorkflowHistoryEventFilterType.CLOSE_EVENT
        ):
            if run_id := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id:
                return dataclasses.replace(self, run_id=run_id)
        return None

    async def previous_run(self) -> "Run | None":
        """The run that this one continues or resumes, unless retention has taken it."""
        handle = self.client.get_workflow_handle(self.workflow_id, run_id=self.run_id)
        first = await anext(aiter(handle.fetch_history_events(page_size=1)))
        for item in _Reader(self).feed(first):
            with contextlib.suppress(Unreadable):
                if item.input and (run_id := (await item.input.read(Submission)).previous_run):
                    try:
                        return await Run.find(self.client, self.workflow_id, run_id)
                    except RPCError as error:
                        if error.status != RPCStatusCode.NOT_FOUND:
                            raise
        return None

    async def lineage(self) -> list["Run"]:
        """This run and those before it, oldest first."""
        runs = [self]
        while earlier := await runs[-1].previous_run():
            runs.append(earlier)
        return runs[::-1]

    async def backwards(self) -> AsyncIterator[Item]:
        reader = _Reader(self)
        request = GetWorkflowExecutionHistoryReverseRequest(
            namespace=self.client.namespace,
            execution=WorkflowExecution(workflow_id=self.workflow_id, run_id=self.run_id),
            maximum_page_size=FIRST_PAGE,
        )
        while True:
            page = await self.client.workflow_service.get_workflow_execution_history_reverse(
                request, retry=True
            )
            for event in page.history.events:
                for item in reader.feed(event):
                    yield item
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token
            request.maximum_page_size = min(request.maximum_page_size * 4, LARGEST_PAGE)

    async def checkpoint(self) -> tuple[Checkpoint, bool]:
        """The latest recorded state, and whether any work was begun after it."""
        stale = False
        async for item in self.backwards():
            if item.name == names.CHECKPOINT and item.result:
                return await item.result.read(Checkpoint), stale
            if item.name == START and item.input:
                start = await item.input.read(Submission)
                return Checkpoint(state=start.state, run_id=start.previous_run or self.run_id), stale
            stale = stale or item.name in (names.MODEL, names.TOOL, CHILD)
        return Checkpoint(state=None), stale


class _Reader:
    """Turns events into items. It pairs a result with its input whichever comes first."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._own = WorkflowSerializationContext(run.client.namespace, run.workflow_id)
        self._inputs: dict[int, Item] = {}
        self._results: dict[int, tuple[Payload | Failure, float]] = {}

    def feed(self, event: HistoryEvent) -> Iterator[Item]:
        kind = event.WhichOneof("attributes")
        if kind is None or kind.startswith(("workflow_task", "activity_task_started", "timer")):
            return
        about, at, own_id = getattr(event, kind), event.event_time.ToMilliseconds() / 1000, event.event_id
        match kind.removesuffix("_event_attributes"):
            case "activity_task_scheduled":
                context = self._activity(about.activity_type.name, about.activity_id, local=False)
                yield from self._opened(
                    Item(about.activity_type.name, at, own_id, self._seal(about.input.payloads, context))
                )
            case "start_child_workflow_execution_initiated":
                context_of_child = WorkflowSerializationContext(self._own.namespace, about.workflow_id)
                sealed = self._seal(about.input.payloads, context_of_child)
                yield from self._opened(Item(CHILD, at, own_id, sealed, workflow_id=about.workflow_id))
            case "child_workflow_execution_started":
                child = about.workflow_execution
                yield Item(
                    CHILD, at, about.initiated_event_id, workflow_id=child.workflow_id, run_id=child.run_id
                )
            case "activity_task_completed":
                yield from self._closed(about.scheduled_event_id, about.result.payloads[0], at)
            case "activity_task_failed" | "activity_task_timed_out":
                yield from self._closed(about.scheduled_event_id, about.failure, at)
            case "child_workflow_execution_completed":
                yield from self._closed(about.initiated_event_id, about.result.payloads[0], at)
            case "marker_recorded" if "result" in about.details and "data" in about.details:
                data = json.loads(about.details["data"].payloads[0].data)
                context = self._activity(data["activity_type"], data["activity_id"], local=True)
                yield Item(
                    data["activity_type"],
                    at,
                    own_id,
                    result=self._seal(about.details["result"].payloads, context),
                )
            case "workflow_execution_started":
                yield Item(START, at, own_id, self._seal(about.input.payloads, self._own))
            case "workflow_execution_signaled":
                yield Item(about.signal_name, at, own_id, self._seal(about.input.payloads, self._own))
            case "workflow_execution_update_accepted":
                asked = about.accepted_request.input
                yield Item(asked.name, at, own_id, self._seal(asked.args.payloads, self._own))

    def _opened(self, item: Item) -> Iterator[Item]:
        self._inputs[item.event_id] = item
        if item.event_id in self._results:
            yield from self._closed(item.event_id, *self._results.pop(item.event_id))
        yield item

    def _closed(self, event_id: int, outcome: Payload | Failure, at: float) -> Iterator[Item]:
        item = self._inputs.pop(event_id, None)
        if item is None:
            self._results[event_id] = (outcome, at)
        elif item.input is None:
            return
        elif isinstance(outcome, Failure):
            converter = item.input.converter.with_context(item.input.context)
            yield Item(item.name, at, event_id, failure=functools.partial(converter.decode_failure, outcome))
        else:
            result = self._seal([outcome], item.input.context)
            yield Item(item.name, at, event_id, item.input, result, item.workflow_id)

    def _seal(self, payloads: Sequence[Payload], context: SerializationContext) -> Sealed | None:
        return Sealed(payloads[0], self._run.client.data_converter, context) if payloads else None

    def _activity(self, name: str, activity_id: str, *, local: bool) -> ActivitySerializationContext:
        # A codec may tie its key to all of this.
        return ActivitySerializationContext(
            namespace=self._own.namespace,
            activity_id=activity_id,
            activity_type=name,
            activity_task_queue=self._run.task_queue,
            workflow_id=self._run.workflow_id,
            workflow_type=self._run.workflow_type,
            is_local=local,
        )
