"""The agent loop. It serves one turn of a run or a conversation, and all that it knows is in `State`."""

import json
from collections.abc import Callable

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from warmloop.records import names
from warmloop.records.calls import ModelResult
from warmloop.records.messages import user_message
from warmloop.records.run import RunResult, State, StopReason, Turn
from warmloop.records.transcript import MAX_TRANSCRIPT_BYTES, shrink
from warmloop.records.usage import Usage
from warmloop.workflows import compaction, display, tools
from warmloop.workflows.keepalive import KeepAlive
from warmloop.workflows.model import Model

MAX_REPAIRS = 2


class Loop:
    def __init__(self, state: State, *, conversation: bool) -> None:
        self.state = state
        self.model = Model(state, conversation=conversation)
        self.keep_alive = KeepAlive(self.model)

    async def serve(self, turn: Turn, must_roll_over: Callable[[], bool]) -> RunResult | None:
        """Go on with the turn from wherever it stands. `None` means that it needs a fresh history first."""
        state = self.state
        self.keep_alive.stop()
        if not turn.begun:
            state.cursor, turn.begun = state.cursor.add(turn.prompt), True
        while True:
            if state.calls:
                await self._run_tools(turn)
            self.model.check_cancelled()
            if limit := self._limit(turn):
                return self.result(*limit)
            if must_roll_over():
                return None
            try:
                if compaction.is_due(self.model):
                    await compaction.compact(self.model, turn)
                elif result := self._take(turn, await self._ask(turn)):
                    return result
            except ApplicationError as error:
                if error.type != names.BUDGET_SPENT:
                    raise
                return self.result("budget", error.message)

    async def _run_tools(self, turn: Turn) -> None:
        display.show(self.state)
        self.keep_alive.start("approval" if any(open.approval_id for open in self.state.calls) else "tool")
        try:
            await tools.Batch(self.model, turn).run()
        finally:
            self.keep_alive.stop()
        tools.close_calls(self.state)

    def _limit(self, turn: Turn) -> tuple[StopReason, str] | None:
        state = self.state
        if turn.steps >= state.plan.max_steps:
            return "max_steps", f"the turn reached max_steps ({state.plan.max_steps})"
        if cap := state.allowance().spent:
            return "budget", f"the budget in {cap} is spent"
        if state.cursor.base.size > MAX_TRANSCRIPT_BYTES and state.plan.compact_at is None:
            return "too_large", f"the transcript is over {MAX_TRANSCRIPT_BYTES:,} bytes"
        return None

    async def _ask(self, turn: Turn) -> ModelResult:
        """Get a reply. If the prompt does not fit, compact, and if it still does not, drop large results."""
        model, compacts = self.model, self.state.plan.compact_at is not None
        may_compact = compacts and self.state.cursor.base.count > 0
        while True:
            try:
                reply = await self._ask_with_room(turn)
                if reply.stop != "overflow" or not may_compact or self._limit(turn):
                    return reply
                turn.voided = self.state.step
            except ApplicationError as error:
                mendable = error.type == names.OVERFLOW and compacts
                if not (mendable and (may_compact or compaction.drop_results(self.state))):
                    raise
            if may_compact:
                may_compact = False
                await compaction.compact(model, turn)

    async def _ask_with_room(self, turn: Turn) -> ModelResult:
        """A reply that the default output limit cut is asked for once more, with the model's highest."""
        plan, reply = self.state.plan, await self.model.step(turn)
        highest = None if plan.fixed_output_limit else plan.traits.max_output_tokens
        if (
            reply.stop != "length"
            or highest in (None, plan.traits.default_output_tokens)
            or self._limit(turn)
        ):
            return reply
        turn.voided = self.state.step
        return await self.model.step(turn, highest)

    def _take(self, turn: Turn, reply: ModelResult) -> RunResult | None:
        """Append a reply and act on it. One that did not finish stays out of the transcript."""
        state, text = self.state, reply.message.text
        if reply.stop == "refusal":
            return self.result("refusal", reply.detail or "the model refused", text)
        if reply.stop in ("length", "overflow"):
            what = "output limit" if reply.stop == "length" else "context window"
            return self.result("max_tokens", f"the reply was cut at the {what}", text)
        state.cursor = state.cursor.add(reply.whole or shrink(reply.message))
        if reply.message.tool_calls:
            tools.open_calls(state, reply.message.tool_calls)
        elif reply.invalid and turn.repairs >= MAX_REPAIRS:
            return self.result("invalid_output", reply.invalid, text)
        elif reply.invalid:
            turn.repairs, turn.voided = turn.repairs + 1, state.step
            repair = (
                f"That does not fit the output schema: {reply.invalid}\nAnswer again, with the JSON alone."
            )
            state.cursor = state.cursor.add(user_message(repair))
        elif reply.stop != "pause":
            return self.result("completed", output=json.loads(text) if state.plan.structured else text)
        return None

    def abandon_step(self) -> None:
        """Leave a valid transcript after a step that was cancelled, or that failed and is not resumed."""
        self.state.unanswered = None
        tools.close_calls(self.state)

    def abandon_turn(self, turn: Turn) -> None:
        """Give up a turn that failed. A prompt that never got through may be the cause, so it goes."""
        self.abandon_step()
        cursor = self.state.cursor
        if not turn.steps:
            self.state.cursor = cursor.at(cursor.base).add(*(e for e in cursor.new if e != turn.prompt))

    def result(
        self, reason: StopReason, detail: str = "", partial: str = "", output: object = None
    ) -> RunResult:
        state = self.state
        usage, steps = state.unreported, state.unreported_steps
        state.unreported, state.unreported_steps = Usage(), 0
        return RunResult(
            output=output,
            stop_reason=reason,
            detail=detail,
            partial_output=partial,
            usage=usage,
            steps=steps,
            id=workflow.info().workflow_id,
        )
