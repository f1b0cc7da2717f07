"""Waiting for a person's decision on a tool call."""

import json
from typing import Any

from temporalio import workflow

from warmloop.records import names
from warmloop.records.run import Approvals, Decision, OpenCall, PendingApproval, State, Verdict
from warmloop.workflows.steps import now, perform, refuse, wait

# Both are carried in the run's state, so both are bounded.
KEPT_VERDICTS = 1_000
MAX_EARLY = 20
MAX_EARLY_BYTES = 10_000


def pending(state: State) -> tuple[PendingApproval, ...]:
    return tuple(
        PendingApproval(
            run_id=workflow.info().workflow_id,
            call_id=open.approval_id,
            tool=open.call.name,
            arguments=open.call.arguments,
            expires_at=open.expires_at,
        )
        for open in state.calls
        if open.approval_id and open.approval_id not in state.verdicts
    )


def request(state: State, open: OpenCall) -> None:
    # A vendor may repeat an id after compaction, and an old decision must not fit the new call.
    repeated = open.call.id in state.verdicts
    open.approval_id = f"{open.call.id}-{state.step}" if repeated else open.call.id
    open.expires_at = now() + state.plan.limits.approval_timeout
    if early := state.early.pop(open.approval_id, None):
        verdict, decision = early
        if _same_arguments(open, decision.arguments):
            decide(state, verdict, decision)


async def announce(state: State) -> None:
    """Put the waiting calls in history, where hooks and remote streams learn of them."""
    if waiting := pending(state):
        summary = f"{len(waiting)} waiting for approval"
        await perform(
            names.ANNOUNCE,
            Approvals(agent=state.plan.agent, step=state.step, pending=waiting),
            Approvals,
            local=True,
            summary=summary,
        )


async def verdict_on(state: State, open: OpenCall) -> Verdict:
    await wait(lambda: open.approval_id in state.verdicts, open.expires_at - now(), "approval timeout")
    return state.verdicts.setdefault(open.approval_id, "timed out")


def validate(state: State, verdict: Verdict, decision: Decision) -> None:
    call_id, open = decision.call_id, _find(state, decision.call_id)
    earlier = state.verdicts.get(call_id) or (state.early[call_id][0] if call_id in state.early else None)
    if earlier and earlier != verdict:
        raise refuse(f"Call {call_id} is already decided: {earlier}")
    if open and decision.arguments is not None and not _same_arguments(open, decision.arguments):
        raise refuse(f"Call {call_id} has other arguments: {open.call.arguments[:500]}")
    if open or call_id in state.verdicts:
        return
    if decision.arguments is None:
        waiting = ", ".join(approval.call_id for approval in pending(state)) or "none"
        raise refuse(f"No call {call_id} waits for approval (waiting: {waiting})")
    if len(state.early) >= MAX_EARLY or len(decision.compact()) > MAX_EARLY_BYTES:
        raise refuse(f"A run keeps {MAX_EARLY} early decisions, of up to {MAX_EARLY_BYTES:,} bytes each")


def decide(state: State, verdict: Verdict, decision: Decision) -> None:
    if decision.call_id in state.verdicts:
        return
    if open := _find(state, decision.call_id):
        state.verdicts[decision.call_id], open.reason = verdict, decision.reason
    else:
        state.early[decision.call_id] = (verdict, decision)


def forget_old(state: State) -> None:
    for call_id in list(state.verdicts)[:-KEPT_VERDICTS]:
        del state.verdicts[call_id]


def _find(state: State, call_id: str) -> OpenCall | None:
    return next((open for open in state.calls if open.approval_id and open.approval_id == call_id), None)


def _same_arguments(open: OpenCall, arguments: Any) -> bool:
    try:
        # As text, since Python takes 1 and true for equal.
        return json.dumps(json.loads(open.call.arguments), sort_keys=True) == json.dumps(
            arguments, sort_keys=True
        )
    except ValueError:
        return False
