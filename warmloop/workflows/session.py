"""What a single run and a conversation share: opening, checkpoints, cancellation and continue-as-new."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, FailureError

from warmloop.cache.hint import tenant_of
from warmloop.records import names
from warmloop.records.base import Stored, digest, explain
from warmloop.records.calls import ImportPage
from warmloop.records.plan import Pinned, PinRequest
from warmloop.records.run import Approvals, Checkpoint, Decision, RunResult, State, Submission, Turn, Verdict
from warmloop.records.transcript import ChunkHeader, Cursor, ref
from warmloop.records.wire import R, accept, decode, encode
from warmloop.workflows import approvals, display
from warmloop.workflows.loop import Loop
from warmloop.workflows.steps import perform, perform_inline, refuse, wait

EXAMPLE = '{"agent": "support", "prompt": "Hello"}'
UPLOAD_TIMEOUT = 300
MAX_CHUNKS = 1_000
# History beyond the live transcript. Each rollover copies that transcript, so the allowance grows with it.
WASTE_BYTES = (4_000_000, 8_000_000)

S = TypeVar("S")
Main = Callable[[S, RawValue], Coroutine[Any, Any, RawValue]]


def any_arguments(run: Main[S]) -> Main[S]:
    """With the wrong number of arguments the SDK would fail the task, again and again, and not the run."""

    @functools.wraps(run)
    async def checked(self: S, *arguments: Any) -> RawValue:
        if len(arguments) != 1:
            raise refuse(f"The input must be one JSON object, such as {EXAMPLE}")
        return await run(self, arguments[0])

    return checked


def parse(kind: type[R], value: Any, example: str) -> R:
    """Input from any client. What is wrong with it ends the request, and is never retried."""
    if not isinstance(value, dict):
        raise refuse(f"The input must be one JSON object, such as {example}")
    try:
        return accept(kind, value)
    except ValidationError as error:
        raise refuse(f"The input is not valid: {explain(error)}") from None


class Session:
    """Subclasses are the workflows."""

    conversation = False

    def __init__(self) -> None:
        self.submission: Submission
        self.loop: Loop | None = None
        self._serving: asyncio.Task[RunResult | None] | None = None
        self._uploads: dict[str, set[int]] = {}
        self._opened_at = 0

    def begin(self, value: RawValue) -> Submission:
        try:
            given = json.loads(value.payload.data)
        except (ValueError, RecursionError) as error:
            raise refuse(f"The input is not JSON, or needs a codec that this worker lacks: {error}") from None
        self.submission = parse(Submission, given, EXAMPLE)
        if state := self.submission.state:
            self.loop = Loop(state, conversation=self.conversation)
        if not workflow.memo_value(names.AGENT_MEMO, ""):
            workflow.upsert_memo({names.AGENT_MEMO: self.submission.agent})
        return self.submission

    async def open(self) -> Loop:
        """Pin the agent, or take over a transcript, so that this run's history stands alone."""
        submission = self.submission
        if self.loop is None:
            asked = PinRequest(
                agent=submission.agent, tenant=tenant_of(submission.key_salt), budget=submission.budget
            )
            pinned = await self.pin(asked)
            key = digest(workflow.info().workflow_id, str(workflow.uuid4()))
            state = State(
                plan=pinned.plan, cursor=Cursor(definition=pinned.digest), session=key[:12], key=key
            )
            state.ttl_seconds = pinned.plan.fixed_ttl
            self.loop = Loop(state, conversation=self.conversation)
        elif submission.previous_run:
            await self._import(self.loop.state, submission.previous_run)
        else:
            await self.uploaded(self.loop.state.cursor.definition)
        self._opened_at = workflow.info().get_current_history_length()
        self._keeping = asyncio.create_task(self.loop.keep_alive.run())
        display.show(self.loop.state)
        return self.loop

    async def pin(self, request: PinRequest) -> Pinned:
        return await perform_inline(names.PIN, request, Pinned, summary="pin the agent", heartbeat=10)

    async def _import(self, state: State, run_id: str) -> None:
        loose, index, count = state.loose(), 0, 1
        while index < count:
            page = ImportPage(run_id=run_id, prompt=state.cursor, loose=loose, index=index)
            header = await perform(
                names.IMPORT,
                page,
                ChunkHeader,
                attempts=30,
                heartbeat=state.plan.limits.heartbeat_timeout,
                summary=f"import the transcript, page {index + 1}",
            )
            index, count = index + 1, header.count

    def has_upload(self, parcel: str) -> bool:
        return self._uploads.get(parcel) == set()

    async def uploaded(self, parcel: str) -> None:
        if not await wait(lambda: self.has_upload(parcel), UPLOAD_TIMEOUT, "upload"):
            raise refuse("The client did not finish uploading the prompt or snapshot")

    async def serve(self, loop: Loop, turn: Turn) -> RunResult | None:
        """Serve a turn. However it ends, a checkpoint is left that a snapshot or a resume can start from."""
        state, result = loop.state, None
        if state.turn and state.turn is not turn:
            loop.abandon_turn(state.turn)
        state.turn, loop.model.cancelled = turn, False
        task = self._serving = asyncio.create_task(loop.serve(turn, self.must_roll_over))
        try:
            await workflow.wait_condition(task.done)
        except asyncio.CancelledError:
            self.stop_turn()
            await workflow.wait_condition(task.done)
            loop.abandon_step()
            await self.book_last_calls(loop)
            await self.save(state)
            with contextlib.suppress(asyncio.CancelledError):
                task.exception()
            raise
        if task.cancelled():
            result = loop.result("cancelled", "the turn was interrupted")
        elif isinstance(error := task.exception(), FailureError):
            await self.save(state)
            kind = error.type if isinstance(error, ApplicationError) else type(error).__name__
            raise refuse(error.message, kind or "Failed")
        elif (result := task.result()) is None:
            return None
        loop.abandon_step()
        # The turn is over only once that is recorded.
        await self.save(state.model_copy(update={"turn": None}))
        state.turn = None
        return result

    def stop_turn(self) -> None:
        if self.loop and self._serving and not self._serving.done():
            self.loop.model.cancelled = True
            self._serving.cancel()

    async def book_last_calls(self, loop: Loop) -> None:
        """Before closing: stop a ping, and hear what it and any interrupted call have used."""
        self._keeping.cancel()
        await workflow.wait_condition(lambda: not loop.model.unbooked)

    async def save(self, state: State) -> None:
        display.show(state)
        # Earlier answers are in history already, and would be repeated at every turn.
        brief = state.model_copy(update={"answers": dict.fromkeys(list(state.answers)[-20:])})
        checkpoint = Checkpoint(state=brief, run_id=workflow.info().run_id)
        await perform(names.CHECKPOINT, checkpoint, Stored, local=True, summary="checkpoint")

    def has_waiting_clients(self) -> bool:
        return False

    def is_long(self, patience: int = 1) -> bool:
        if self.loop is None or self.loop.model.unbooked:
            return False
        events = workflow.info().get_current_history_length() - self._opened_at
        return events > patience * self.loop.state.plan.limits.rollover_events

    def must_roll_over(self) -> bool:
        info = workflow.info()
        if (
            self.loop is None
            or self.loop.model.unbooked
            or info.get_current_history_length() == self._opened_at
        ):
            return False
        state = self.loop.state
        # A plain client that waits for a turn would have to ask again, so that is put off while it can be.
        patience = 2 if self.has_waiting_clients() else 1
        if info.get_current_history_size() < WASTE_BYTES[0]:
            return self.is_long(patience)
        live = state.cursor.base.size + sum(ref(entry).size for entry in (*state.cursor.new, *state.loose()))
        waste = info.get_current_history_size() - live - 4 * state.plan.prefix_tokens
        return self.is_long(patience) or waste > patience * min(max(live, WASTE_BYTES[0]), WASTE_BYTES[1])

    def roll_over(self, state: State) -> NoReturn:
        carried = Submission(
            agent=state.plan.agent,
            caller=self.submission.caller,
            state=state,
            previous_run=workflow.info().run_id,
        )
        workflow.continue_as_new(encode(carried))

    @workflow.signal(name=names.CHUNK)
    def chunk(self, value: RawValue) -> None:
        """A part of a parcel. It only has to be in history, so just the count is kept."""
        with contextlib.suppress(ValidationError):
            header = decode(ChunkHeader, value)
            missing = self._uploads.setdefault(header.parcel, set(range(min(header.count, MAX_CHUNKS))))
            missing.discard(header.index)

    @workflow.signal(name=names.TEXT)
    def text(self, value: RawValue) -> None:
        """Streamed text. Remote clients read it from history."""

    @workflow.query(name=names.PENDING)
    def pending(self) -> RawValue:
        return encode(Approvals(pending=approvals.pending(self.loop.state) if self.loop else ()))

    @workflow.update(name=names.APPROVE)
    async def approve(self, decision: Any) -> str:
        return await self._decide("approved", decision)

    @approve.validator
    def _may_approve(self, decision: Any) -> None:
        self._check("approved", decision)

    @workflow.update(name=names.DENY)
    async def deny(self, decision: Any) -> str:
        return await self._decide("denied", decision)

    @deny.validator
    def _may_deny(self, decision: Any) -> None:
        self._check("denied", decision)

    def _check(self, verdict: Verdict, value: Any) -> Decision:
        named = {"call_id": value} if isinstance(value, str) else value
        decision = parse(Decision, named, '{"call_id": "toolu_1", "reason": "why"}')
        if self.loop:
            approvals.validate(self.loop.state, verdict, decision)
        elif decision.arguments is None:
            raise refuse(f"No call {decision.call_id} waits for approval: the run has only just begun")
        return decision

    async def _decide(self, verdict: Verdict, value: Any) -> str:
        await workflow.wait_condition(lambda: self.loop is not None)
        decision = self._check(verdict, value)
        if self.loop:
            approvals.decide(self.loop.state, verdict, decision)
        return verdict
