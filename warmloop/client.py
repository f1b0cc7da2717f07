"""A typed client for runs that any worker serves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self, Unpack
from urllib.parse import quote

from pydantic import BaseModel
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client as TemporalClient
from temporalio.client import (
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowHandle,
)
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.exceptions import TemporalError, WorkflowAlreadyStartedError

from warmloop import connection, following
from warmloop.activities.history import START, Run, read
from warmloop.activities.transcripts import Transcripts
from warmloop.agent import Prompt, RunOptions, StartOptions
from warmloop.connection import translated
from warmloop.conversations import Conversation
from warmloop.errors import Rejected
from warmloop.hooks import HookContext, HookEvent
from warmloop.logs import logger
from warmloop.records import names
from warmloop.records.plan import Snapshot
from warmloop.records.run import Approvals, Decision, PendingApproval, RunResult, Submission
from warmloop.records.transcript import Ref
from warmloop.records.wire import encode
from warmloop.submissions import check_id, new_id, pack_start, start, start_options, typed

# A live worker polls again at least once a minute.
POLL_AGE = 70
# Long enough to wait out a dead worker's sticky queue.
PROBE_TIMEOUT = 5


@dataclass(frozen=True, slots=True)
class RunStatus:
    id: str
    agent: str
    status: str
    """`running`, `completed`, `failed`, `cancelled`, `terminated` or `timed out`."""
    conversation: bool
    task_queue: str
    started_at: datetime
    closed_at: datetime | None
    parent_id: str | None


class Client:
    def __init__(self, temporal: TemporalClient, ui_url: str | None = None) -> None:
        self.temporal, self._ui_url = temporal, ui_url
        self._polled_at: dict[str, float] = {}

    @classmethod
    async def connect(cls, *, codec: PayloadCodec | DataConverter | None = None, **options: Any) -> Self:
        """`options` are those of Temporal's `Client.connect`, and win over its environment and profiles."""
        return cls(*await connection.connect(codec, options))

    async def check_namespace(self) -> None:
        with translated(""):
            asked = DescribeNamespaceRequest(namespace=self.temporal.namespace)
            await self.temporal.workflow_service.describe_namespace(asked, retry=True)

    def url(self, id: str) -> str | None:
        """The run's page in the embedded server's UI."""
        path = f"namespaces/{self.temporal.namespace}/workflows/{quote(id, safe='')}"
        return self._ui_url and f"{self._ui_url}/{path}"

    async def submit(
        self,
        agent: str,
        prompt: Prompt,
        *,
        task_queue: str | None = None,
        stream_text: bool = False,
        **options: Unpack[RunOptions],
    ) -> str:
        """Start a run and return its id. An id that exists already is not run again."""
        id, queue = options.pop("id", None) or new_id(agent), task_queue or agent
        packed = pack_start(agent, prompt or "", stream_text=stream_text, **options)  # type: ignore[misc]
        if await start(self.temporal, names.RUN, packed, id, queue):
            await self.warn_if_unserved(queue)
        return id

    async def result(self, id: str, output_type: type[BaseModel] | None = None) -> RunResult:
        """Wait for the run to end. Raises `RunFailed` if it failed or was cancelled."""
        with translated(id):
            return typed(read(RunResult, await self._handle(id).result()), output_type)

    async def status(self, id: str) -> RunStatus:
        return await _status(await self._describe(id))

    async def runs(self, agent: str | None = None, *, running: bool = False) -> AsyncIterator[RunStatus]:
        """Runs and conversations, newest first: open ones by their start, and closed ones by their end."""
        # Temporal lists every open run first, so idle conversations would hide all the rest.
        kinds = ['= "Running"'] if running else ['= "Running"', 'NOT IN ("Running", "ContinuedAsNew")']
        ours = f'WorkflowType IN ("{names.RUN}", "{names.CONVERSATION}")'
        lists = [
            self.temporal.list_workflows(f"{ours} AND ExecutionStatus {kind}", page_size=200)
            for kind in kinds
        ]
        seen = set()
        with translated(""):
            heads = {rest: found for rest in lists if (found := await anext(rest, None))}
            while heads:
                rest = max(heads, key=lambda key: heads[key].close_time or heads[key].start_time)
                status = await _status(heads.pop(rest))
                # A resumed run has a failed one before it.
                if status.id not in seen and agent in (None, status.agent):
                    seen.add(status.id)
                    yield status
                if found := await anext(rest, None):
                    heads[rest] = found

    async def is_polled(self, task_queue: str) -> bool:
        """Whether a worker has polled this queue lately."""
        if time.monotonic() - self._polled_at.get(task_queue, -POLL_AGE) < PROBE_TIMEOUT:
            return True
        asked = DescribeTaskQueueRequest(
            namespace=self.temporal.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with translated(""):
            pollers = (await self.temporal.workflow_service.describe_task_queue(asked, retry=True)).pollers
        if polled := any(time.time() - poller.last_access_time.seconds < POLL_AGE for poller in pollers):
            self._polled_at[task_queue] = time.monotonic()
        return polled

    async def warn_if_unserved(self, task_queue: str) -> None:
        if not await self.is_polled(task_queue):
            logger().warning("warmloop.no_worker", task_queue=task_queue, detail=no_worker(task_queue))

    async def has_worker(self, id: str) -> bool:
        """Whether a worker answers for this run now. One that was just killed still counts as polling."""
        if not await self.is_polled((await self.status(id)).task_queue):
            return False
        with contextlib.suppress(TemporalError, TimeoutError):
            await asyncio.wait_for(self._handle(id).query(names.PENDING, result_type=RawValue), PROBE_TIMEOUT)
            return True
        return False

    async def cancel(self, id: str) -> None:
        """Stop the calls in flight and close the run. It can still be resumed, or saved as a snapshot."""
        if (found := await self.status(id)).status != "running":
            raise Rejected(f"Run {id} has ended: {found.status}")
        with translated(id):
            await self._handle(id).cancel()

    async def resume(self, id: str) -> RunStatus:
        """Make a failed or cancelled run go on from where it stopped. An open run only needs a worker.

        For a conversation's failed turn, see `Conversation.resume`.
        """
        found = await self.status(id)
        if found.status in ("running", "completed"):
            return found
        if found.parent_id:
            raise Rejected(f"Run {id} is a sub-agent's. Resume its parent, {found.parent_id}")
        run = await self.find(id)
        with translated(id):
            checkpoint, stale = await run.checkpoint()
            if stale or found.status not in ("failed", "cancelled"):
                raise Rejected(f"Run {id} was {found.status} before it could record where it stood")
            submission = await _first_input(run)
            if (state := checkpoint.state) and (state.turn or found.conversation):
                submission = Submission(agent=submission.agent, state=state, previous_run=checkpoint.run_id)
            elif submission.state or isinstance(submission.prompt, Ref):
                raise Rejected(f"Run {id} failed before its upload was used. Submit it again, under a new id")
            again = start_options(submission.agent, id, run.task_queue)
            again["id_reuse_policy"] = WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY
            # Two resumes at once start one run.
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await self.temporal.start_workflow(
                    run.workflow_type,
                    encode(submission),
                    **again,
                )
        return await self.status(id)

    async def pending(self, id: str) -> list[PendingApproval]:
        """The calls that wait for approval, in the run and its sub-agents. It needs a worker."""
        described = await self._describe(id)
        if described.close_time:
            return []
        with translated(id):
            waiting = read(Approvals, await self._handle(id).query(names.PENDING, result_type=RawValue))
        # A child is listed before it exists, and has no run id until then.
        started = (child for child in described.raw_description.pending_children if child.run_id)
        children = [self.pending(child.workflow_id) for child in started]
        return [
            *waiting.pending,
            *(approval for found in await asyncio.gather(*children) for approval in found),
        ]

    async def approve(self, id: str, call_id: str, *, arguments: Any = None) -> None:
        """With `arguments`, the approval holds for those alone, and may come before the call."""
        await self._decide(names.APPROVE, id, Decision(call_id=call_id, arguments=arguments))

    async def deny(self, id: str, call_id: str, reason: str = "", *, arguments: Any = None) -> None:
        """The model is told, with the reason, and goes on."""
        await self._decide(names.DENY, id, Decision(call_id=call_id, reason=reason, arguments=arguments))

    async def _decide(self, update: str, id: str, decision: Decision) -> None:
        if (await self._describe(id)).raw_description.pending_children:
            owners = [found.run_id for found in await self.pending(id) if found.call_id == decision.call_id]
            if len(owners) > 1 and id not in owners:
                raise Rejected(
                    f"Several runs have a call {decision.call_id}. Name one of: {', '.join(owners)}"
                )
            id = owners[0] if owners else id
        with translated(id):
            await self._handle(id).execute_update(update, encode(decision))

    async def events(self, id: str) -> AsyncGenerator[HookContext, None]:
        """A run's step events from its start, read from history. Text comes if it was asked for."""
        with translated(id):
            async for event in following.events(await self.find(id)):
                yield event
        result, agent = await self.result(id), (await self.status(id)).agent
        yield HookContext(HookEvent.RESULT, id, agent, result.steps, data={"result": result})

    async def snapshot(self, id: str) -> Snapshot:
        """The transcript at the end of the latest turn, with all that is pinned. It needs no worker."""
        run = await self.find(id)
        with translated(id):
            checkpoint, _ = await run.checkpoint()
            if (state := checkpoint.state) is None:
                raise Rejected(f"Run {id} has not finished a turn yet")
            cursor = state.cursor.add(*state.results())
            transcript = await Transcripts().load(await self.find(id, checkpoint.run_id), cursor)
        return Snapshot(
            plan=state.plan,
            definition=transcript.definition,
            messages=tuple(transcript.messages),
            unsigned=cursor.unsigned,
            session=state.session,
            sent=cursor.base.count,
            ttl_seconds=state.ttl_seconds,
            omit=state.omit,
        )

    def conversation(
        self,
        agent: str,
        *,
        task_queue: str | None = None,
        output_type: type[BaseModel] | None = None,
        **options: Unpack[StartOptions],
    ) -> Conversation:
        """The conversation with this id. The first turn from any client starts it."""
        id = check_id(options.pop("id", None) or new_id(agent))
        opening = pack_start(agent, None, **options)  # type: ignore[misc]
        return Conversation(self.temporal, id, opening, task_queue or agent, output_type)

    async def find(self, id: str, run_id: str | None = None) -> Run:
        """One run's history, to read records from."""
        with translated(id):
            return await Run.find(self.temporal, check_id(id), run_id)

    async def _describe(self, id: str) -> WorkflowExecutionDescription:
        with translated(id):
            described = await self._handle(id).describe()
        if described.workflow_type not in (names.RUN, names.CONVERSATION):
            raise Rejected(f"{id} is a workflow of type {described.workflow_type}, not a warmloop run")
        return described

    def _handle(self, id: str) -> WorkflowHandle[Any, RawValue]:
        return self.temporal.get_workflow_handle(check_id(id), result_type=RawValue)


def no_worker(task_queue: str) -> str:
    return f"No worker is polling the task queue {task_queue}. The run waits until one is started."


async def _status(found: WorkflowExecution) -> RunStatus:
    status = (
        found.status.name.lower().replace("_", " ").replace("canceled", "cancelled") if found.status else ""
    )
    try:
        agent = str(await found.memo_value(names.AGENT_MEMO, ""))
    except KeyError:
        agent = ""  # It is encrypted, and this client has no codec.
    return RunStatus(
        id=found.id,
        agent=agent,
        status=status,
        conversation=found.workflow_type == names.CONVERSATION,
        task_queue=found.task_queue,
        started_at=found.start_time,
        closed_at=found.close_time,
        parent_id=found.parent_id,
    )


async def _first_input(run: Run) -> Submission:
    async for item in run.forwards():
        if item.name == START and item.input:
            return await item.input.read(Submission)
    raise Rejected(f"Run {run.workflow_id} was submitted without an input. Submit it again, under a new id")
