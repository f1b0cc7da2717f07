"""Running one step's tool calls in parallel, as activities or child workflows."""

import asyncio
import json
from collections.abc import Sequence

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ChildWorkflowError, FailureError

from warmloop.records import names
from warmloop.records.base import digest
from warmloop.records.calls import Recorded, RunRef, ToolInvocation
from warmloop.records.messages import ToolCall
from warmloop.records.plan import Budget, ToolRule
from warmloop.records.run import Caller, Checkpoint, OpenCall, RunResult, State, Submission, Turn
from warmloop.records.transcript import MAX_TRANSCRIPT_BYTES, SHOWN_BYTES, Entry, Ref, shrink
from warmloop.records.usage import Usage
from warmloop.records.wire import MAX_PAYLOAD_BYTES, decode, encode
from warmloop.workflows import approvals, display
from warmloop.workflows.model import Model
from warmloop.workflows.steps import perform, perform_inline, refuse

# One workflow task's commands must fit one gRPC message.
MAX_PARALLEL = 64
MAX_CALLS = 500
# The activity enforces the tool's timeout itself, so that the model gets a result.
TIMEOUT_GRACE = 10

UNKNOWN = "It may or may not have taken effect, so check before you call it again."


def open_calls(state: State, calls: Sequence[ToolCall]) -> None:
    state.calls = [OpenCall(call=call) for call in calls]
    for index, open in enumerate(state.calls):
        rule = state.plan.tools.get(open.call.name)
        if rule is None:
            open.result = open.error(f"There is no tool named {open.call.name!r}. Use a declared tool.")
        elif index >= MAX_CALLS:
            open.result = open.error(f"Not run: one reply may make {MAX_CALLS} calls.")
        elif rule.approval:
            approvals.request(state, open)


def close_calls(state: State) -> None:
    state.cursor = state.cursor.add(*state.results())
    calls, state.calls = state.calls, []
    for open in calls:
        if open.approval_id:
            state.verdicts.setdefault(open.approval_id, "cancelled")
    approvals.forget_old(state)
    state.large_results = [
        OpenCall(call=open.call.model_copy(update={"arguments": ""}), result=open.result)
        for open in calls
        if isinstance(open.result, Ref)
    ]


class Batch:
    def __init__(self, model: Model, turn: Turn) -> None:
        self.model, self.state, self.turn = model, model.state, turn
        self.rules = self.state.plan.tools
        self.open = [(index, open) for index, open in enumerate(self.state.calls) if open.result is None]
        self.slots = asyncio.Semaphore(MAX_PARALLEL)
        self.shown = min(SHOWN_BYTES, 100 * SHOWN_BYTES // len(self.state.calls))
        # Fixed before any call starts, so that the shares add up to what is left.
        self.room = max(MAX_TRANSCRIPT_BYTES - self.state.cursor.head.size, 0) // len(self.state.calls)
        self.max_text = min(self.state.plan.limits.tool_result_bytes, max(self.room // 2, SHOWN_BYTES))
        agents = sum(bool(self.rules[open.call.name].agent) for _, open in self.open)
        self.share = self.state.allowance(agents) if agents else Budget()

    async def run(self) -> None:
        await approvals.announce(self.state)
        # Siblings of a failed sub-agent finish first, so that a resume does not run them again.
        settling = (self._settle(index, open) for index, open in self.open)
        for outcome in await asyncio.gather(*settling, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _settle(self, index: int, open: OpenCall) -> None:
        if open.approval_id:
            verdict = await approvals.verdict_on(self.state, open)
            display.show(self.state)
            if verdict != "approved":
                why = "it was denied" if verdict == "denied" else "nobody approved it in time"
                open.result = open.error(f"Not run: {why}. {open.reason}".strip())
                return
        rule = self.rules[open.call.name]
        async with self.slots:
            self.model.check_cancelled()
            try:
                await (self._delegate(index, open, rule) if rule.agent else self._invoke(index, open, rule))
            except asyncio.CancelledError:
                open.result = open.error(f"Cancelled while it ran. {UNKNOWN}")
                raise

    async def _invoke(self, index: int, open: OpenCall, rule: ToolRule) -> None:
        state, limits = self.state, self.state.plan.limits
        invocation = ToolInvocation(
            agent=state.plan.agent,
            step=state.step,
            metadata=self.turn.metadata,
            call=open.call,
            key=digest(state.key, f"{state.step}.{index}"),
            timeout=rule.timeout or limits.tool_timeout,
            max_text=self.max_text,
            room=max(self.room, 8 * SHOWN_BYTES),
            inline_room=MAX_PAYLOAD_BYTES // len(self.open) if rule.inline else None,
            approved=bool(open.approval_id),
        )
        try:
            recorded = await (perform_inline if rule.inline else perform)(
                names.TOOL,
                invocation,
                Recorded,
                timeout=invocation.timeout + TIMEOUT_GRACE,
                attempts=5 if rule.idempotent else 1,
                heartbeat=limits.heartbeat_timeout,
                summary=display.tool_summary(open.call),
            )
        except FailureError:
            open.result = open.error(f"The worker stopped while this tool ran: outcome unknown. {UNKNOWN}")
        else:
            self._keep(open, recorded.entry)

    async def _delegate(self, index: int, open: OpenCall, rule: ToolRule) -> None:
        state = self.state
        child_id = f"{workflow.info().workflow_id}~{rule.agent}-{state.step}.{index}"
        caller = Caller(call_id=open.call.id, name=open.call.name, max_text=self.max_text)
        try:
            submission = Submission(
                agent=rule.agent,
                prompt=str(json.loads(open.call.arguments)["prompt"]),
                metadata=self.turn.metadata,
                key_salt=state.plan.tenant,
                budget=self.share,
                caller=caller,
            )
        except (ValueError, LookupError, TypeError):
            open.result = open.error('Bad arguments. Pass {"prompt": "the task, in full"}.')
            return
        if open.child_run and (earlier := await _restore(child_id, open.child_run)).state:
            state_now = _resumed(earlier.state, self.share)
            submission = submission.model_copy(update={"state": state_now, "previous_run": earlier.run_id})
        try:
            value = await workflow.execute_child_workflow(
                names.RUN,
                encode(submission),
                id=child_id,
                result_type=RawValue,
                memo={names.AGENT_MEMO: rule.agent},
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                static_summary=display.tool_summary(open.call),
            )
        except ChildWorkflowError as error:
            if stopped := (await _restore(child_id, error.run_id)).state:
                state.spend(stopped.unreported, stopped.unreported_steps)
            self.model.check_cancelled()
            if not isinstance(error.cause, ApplicationError):
                open.result = open.error(f"Someone stopped this agent before it answered. {UNKNOWN}")
                return
            open.child_run = error.run_id
            raise refuse(f"Sub-agent run {child_id} failed: {error.cause}", "SubAgentFailed") from None
        result = decode(RunResult, value)
        state.spend(result.usage, result.steps)
        self._keep(open, caller.message(result))

    def _keep(self, open: OpenCall, entry: Entry | None) -> None:
        open.result = shrink(entry, self.shown) if entry else None


async def _restore(workflow_id: str, run_id: str) -> Checkpoint:
    asked = RunRef(workflow_id=workflow_id, run_id=run_id)
    return await perform(names.RESTORE, asked, Checkpoint, summary="read a sub-agent's checkpoint")


def _resumed(child: State, share: Budget) -> State:
    """The parent has booked what the sub-agent spent, so it starts a new account with what is left."""
    child.plan = child.plan.model_copy(update={"budget": child.allowance().tighter(share)})
    child.usage = child.unreported = Usage()
    child.steps = child.unreported_steps = 0
    return child
