"""A long-lived workflow that takes turns by update."""

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from warmloop.records import names
from warmloop.records.plan import Adoption, Plan
from warmloop.records.run import RunResult, State, TurnRequest
from warmloop.records.transcript import MAX_HELD_BYTES, Ref, ref
from warmloop.records.wire import accept, encode
from warmloop.workflows import compaction
from warmloop.workflows.loop import Loop
from warmloop.workflows.session import Session, any_arguments, parse
from warmloop.workflows.steps import refuse

# Temporal allows ten updates in flight, and an approval must still get through.
MAX_WAITING = 8
KEPT_IDS = 1_000
KEPT_ANSWERS = 10
KEPT_ANSWER_BYTES = 20_000

Outcome = RunResult | ApplicationError


@workflow.defn(name=names.CONVERSATION)
class Conversation(Session):
    conversation = True

    def __init__(self) -> None:
        super().__init__()
        self._open = self._ending = self._adopting = False
        self._outcomes: dict[str, asyncio.Future[Outcome]] = {}
        self._waiting = 0
        self._closed: ApplicationError | None = None
        """What those who still wait are told when this run ends."""

    @workflow.run
    @any_arguments
    async def run(self, value: RawValue) -> RawValue:
        try:
            if self.begin(value).prompt is not None:
                raise refuse("A conversation starts without a prompt. Send it as the update `turn`")
            loop = await self.open()
            self._open = True
            goes_on = await self._take_turns(loop)
        except ApplicationError as error:
            await self._close(error)
            raise
        except asyncio.CancelledError:
            await self._close(refuse("The conversation was cancelled", names.CANCELLED))
            raise
        if goes_on:
            await self._close(refuse("The conversation continued as new. Send the update again", names.MOVED))
            self.roll_over(loop.state)
        await self._close(refuse("The conversation has ended"))
        await self.book_last_calls(loop)
        total = {"usage": loop.state.usage, "steps": loop.state.steps}
        return encode(loop.result("completed").model_copy(update=total), full=True)

    async def _take_turns(self, loop: Loop) -> bool:
        """Returns whether the conversation goes on in a new run."""
        state = loop.state
        while True:
            if not (state.turn or state.queue):
                loop.keep_alive.start("turn")
            try:
                # Repeated updates also fill an idle history, and a run takes only so many.
                await workflow.wait_condition(
                    lambda: not self._adopting and (_busy(state) or self._ending or self.is_long())
                )
            except asyncio.CancelledError:
                # The last turn's checkpoint lacks the pings since.
                await self.book_last_calls(loop)
                await self.save(state)
                raise
            if not _busy(state):
                return not self._ending
            turn = state.turn if state.turn and not state.turn.failed else state.queue.pop(0)
            try:
                result = await self.serve(loop, turn)
            except ApplicationError as error:
                turn.failed = True
                self._settle(turn.id, error)
                continue
            if result is None:
                return True
            _remember(state, turn.id, result)
            self._settle(turn.id, result)
            if self.must_roll_over() and not self._ending:
                return True

    def has_waiting_clients(self) -> bool:
        return bool(self._outcomes) or self._adopting

    def _settle(self, turn_id: str, outcome: Outcome) -> None:
        if waiting := self._outcomes.pop(turn_id, None):
            waiting.set_result(outcome)

    async def _close(self, error: ApplicationError) -> None:
        self._closed = error
        for turn_id in list(self._outcomes):
            self._settle(turn_id, error)
        await workflow.wait_condition(workflow.all_handlers_finished)

    async def _opened(self) -> Loop:
        if not self._open:
            await workflow.wait_condition(lambda: self._open or self._closed is not None)
        if self._closed:
            raise self._closed
        assert self.loop is not None
        return self.loop

    async def _outcome(self, turn_id: str) -> RawValue:
        outcome = await self._outcomes.setdefault(turn_id, asyncio.Future())
        if isinstance(outcome, ApplicationError):
            raise outcome
        return encode(outcome, full=True)

    @workflow.update(name=names.TURN)
    async def turn(self, value: Any) -> RawValue:
        request, update = accept(TurnRequest, value), workflow.current_update_info()
        turn_id = request.id or (update.id if update else "")
        self._waiting += 1
        try:
            state = (await self._opened()).state
            if turn_id in state.answers:
                if (answer := state.answers[turn_id]) is None:
                    raise refuse(f"Turn {turn_id} was answered already, and its answer is no longer kept")
                return encode(answer, full=True)
            if state.turn and state.turn.id == turn_id:
                state.turn.failed = False
            elif all(queued.id != turn_id for queued in state.queue) and (turn := request.turn(turn_id)):
                state.queue.append(turn)
            return await self._outcome(turn_id)
        finally:
            self._waiting -= 1

    @turn.validator
    def _may_turn(self, value: Any) -> None:
        request = parse(TurnRequest, value, '{"prompt": "Hello", "id": "turn-1"}')
        if self._ending:
            raise refuse("The conversation has ended")
        if self._waiting >= MAX_WAITING:
            raise refuse(f"{MAX_WAITING} turns are waiting already. Send this one after an answer")
        if isinstance(request.prompt, Ref) and not self.has_upload(request.prompt.digest):
            raise refuse("The prompt's upload went to an earlier run. Send both again", names.MOVED)
        if self.loop and (prompt := request.entry()):
            held = self.loop.state.cursor.head.size + sum(ref(t.prompt).size for t in self.loop.state.queue)
            if held + ref(prompt).size > MAX_HELD_BYTES:
                raise refuse(f"With this prompt the conversation would hold over {MAX_HELD_BYTES:,} bytes")

    @workflow.update(name=names.RESUME)
    async def resume(self) -> RawValue:
        """Go on with the turn that failed, or wait for the one that is running."""
        state = (await self._opened()).state
        if state.turn is None:
            raise refuse("No turn of this conversation has failed or is running")
        state.turn.failed = False
        return await self._outcome(state.turn.id)

    @workflow.update(name=names.INTERRUPT)
    async def interrupt(self) -> None:
        """Cancel the running turn and keep the conversation."""
        await self._opened()
        self.stop_turn()

    @workflow.update(name=names.ADOPT)
    async def adopt(self) -> RawValue:
        """Between turns, pin the agent as the worker has it now."""
        loop = await self._opened()
        await workflow.wait_condition(
            lambda: self._closed is not None or not (self._adopting or _busy(loop.state))
        )
        await self._opened()
        self._adopting = True
        try:
            pinned = await self.pin(loop.state.plan.asked)
            adoption = _adopt(loop, pinned.plan, pinned.digest)
            await self.save(loop.state)
        finally:
            self._adopting = False
        return encode(adoption, full=True)

    @workflow.signal(name=names.END)
    def end(self) -> None:
        """Finish the turns that are waiting, then close."""
        self._ending = True


def _busy(state: State) -> bool:
    return bool(state.queue or (state.turn and not state.turn.failed))


def _remember(state: State, turn_id: str, result: RunResult) -> None:
    """Ids are kept for long, so that no turn runs twice. Answers are kept for a client that asks again."""
    state.answers[turn_id] = result
    ids = list(state.answers)
    for age, earlier in enumerate(reversed(ids[-KEPT_ANSWERS - 1 : -1]), 1):
        answer = state.answers[earlier]
        if answer and (age >= KEPT_ANSWERS or len(answer.compact()) > KEPT_ANSWER_BYTES):
            state.answers[earlier] = None
    for earlier in ids[:-KEPT_IDS]:
        del state.answers[earlier]


def _adopt(loop: Loop, plan: Plan, definition: str) -> Adoption:
    state, before = loop.state, loop.state.plan
    if state.turn:
        loop.abandon_turn(state.turn)
    state.plan, state.turn = plan, None
    cursor = state.cursor.model_copy(update={"definition": definition})
    lost = unsigned = 0
    if plan.binding == before.binding:
        state.cursor = cursor
        # A lifetime that "auto" has chosen stays, as choosing again could rewrite a warm prefix.
        if plan.policy != before.policy:
            state.ttl_seconds = plan.fixed_ttl
        detail = "The prefix is the same, so the cache and all reasoning are kept."
    else:
        lost, unsigned = state.last.usage.input_tokens if state.last else 0, cursor.head.count
        compaction.restart(loop.model, cursor.model_copy(update={"unsigned": unsigned}))
        state.omit = ()
        detail = (
            f"The prefix changed. The next request writes about {lost:,} tokens again, "
            "and the model's signed reasoning from earlier turns is left out."
        )
    return Adoption(
        prefix_key=plan.prefix_key,
        previous_prefix_key=before.prefix_key,
        lost_tokens=lost,
        unsigned_messages=unsigned,
        detail=detail,
    )
