"""A client's side of a conversation."""

import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic import BaseModel
from temporalio.client import Client as TemporalClient
from temporalio.client import WithStartWorkflowOperation
from temporalio.common import RawValue, WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from warmloop.activities.history import read
from warmloop.activities.runtime import update_with_start
from warmloop.agent import Prompt
from warmloop.connection import translated
from warmloop.errors import Rejected, RunFailed
from warmloop.records import names
from warmloop.records.plan import Adoption
from warmloop.records.run import RunResult, Submission, TurnRequest
from warmloop.records.wire import encode
from warmloop.submissions import Packed, pack, start, start_options, typed

# A turn may cross several rollovers, but each one is progress.
MAX_MOVES = 1_000


class Conversation:
    """Any number of clients may hold the same one. Turns are answered in the order that they arrive."""

    def __init__(
        self,
        temporal: TemporalClient,
        id: str,
        opening: Packed[Submission],
        task_queue: str,
        output_type: type[BaseModel] | None,
    ) -> None:
        self.id = id
        self._temporal, self._opening, self._task_queue = temporal, opening, task_queue
        self._output_type = output_type
        self._handle = temporal.get_workflow_handle(id)
        self._started = False

    async def send(
        self,
        prompt: Prompt,
        *,
        turn_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        stream_text: bool = False,
    ) -> RunResult:
        """Send a turn and wait for its answer. The same `turn_id` is never answered twice."""
        turn_id = turn_id or uuid.uuid4().hex
        packed = pack(TurnRequest, prompt or "", id=turn_id, metadata=metadata or {}, stream_text=stream_text)

        async def ask() -> RawValue:
            if not self._started and (packed.parcels or self._opening.parcels):
                await start(self._temporal, names.CONVERSATION, self._opening, self.id, self._task_queue)
            await packed.upload(self._handle)
            opening: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
                names.CONVERSATION,
                encode(self._opening.input),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                **start_options(self._opening.input.agent, self.id, self._task_queue),
            )
            answer = await update_with_start(self._temporal, names.TURN, packed.input, opening)
            self._started = True
            return answer

        return typed(read(RunResult, await self._following(ask)), self._output_type)

    async def resume(self) -> RunResult:
        """Go on with the turn that failed, from the step that failed."""
        return typed(read(RunResult, await self._update(names.RESUME)), self._output_type)

    async def interrupt(self) -> None:
        """Cancel the running turn. What it had finished stays in the transcript."""
        await self._update(names.INTERRUPT)

    async def adopt(self) -> Adoption:
        """Take on the agent's current prompt, tools and settings. The result says what that costs."""
        return read(Adoption, await self._update(names.ADOPT))

    async def end(self) -> None:
        """Close the conversation once the turns that wait are answered."""
        with translated(self.id):
            await self._handle.signal(names.END)

    async def _update(self, name: str) -> RawValue:
        return await self._following(lambda: self._handle.execute_update(name, result_type=RawValue))

    async def _following(self, ask: Callable[[], Awaitable[RawValue]]) -> RawValue:
        """Ask again whenever the conversation has continued as new."""
        for _ in range(MAX_MOVES):
            try:
                with translated(self.id):
                    return await ask()
            except WorkflowAlreadyStartedError:
                raise Rejected(
                    f"Conversation {self.id} is closed. Resume it, or go on from its snapshot"
                ) from None
            except RunFailed as error:
                if error.kind != names.MOVED:
                    raise
        raise Rejected(f"Conversation {self.id} keeps continuing as new")
