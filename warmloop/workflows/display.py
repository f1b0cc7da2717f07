"""What the Temporal UI shows: activity summaries and the workflow's live details."""

import re

from temporalio import workflow

from warmloop.records.calls import ModelCall
from warmloop.records.messages import ToolCall
from warmloop.records.model import Traits
from warmloop.records.run import State
from warmloop.records.usage import dollars

SHOWN_APPROVALS = 10

_NOT_IN_A_NAME = re.compile(r"[^\w.-]")
# Whatever could end a code span or a table cell, or be read as a tag before either is parsed.
_NOT_IN_CODE = str.maketrans({"`": "\u02cb", "|": "\u00a6", "<": "\u2039", ">": "\u203a"})


def request_summary(call: ModelCall, traits: Traits) -> str:
    label = {"step": "step", "summary": "summary at step", "ping": "ping after step"}[call.purpose]
    if (hint := call.cache) is None:
        return f"{label} {call.step} · caching off"
    tier = traits.tier(hint.ttl_seconds)
    seconds = hint.ttl_seconds if hint.stored or tier is None else tier.seconds
    points = " ".join(hint.breakpoints) or "no breakpoints"
    return f"{label} {call.step} · key {hint.prefix_key[:8]} · {points} · {_lifetime(seconds)}"


def _lifetime(seconds: int | None) -> str:
    if seconds is None:
        return "vendor lifetime"
    size, unit = next(
        (size, unit) for size, unit in ((3600, "h"), (60, "m"), (1, "s")) if seconds % size == 0
    )
    return f"{seconds // size}{unit}"


def tool_summary(call: ToolCall) -> str:
    return f"tool {_NOT_IN_A_NAME.sub('?', call.name[:64])}"


def show(state: State) -> None:
    usage = state.usage
    lines = [
        "| Steps | Hit rate | Read | Written | Uncached | Cost | Saving |",
        "|---|---|---|---|---|---|---|",
        f"| {state.steps} | {usage.hit_rate:.0%} | {usage.cache_read_input_tokens:,} "
        f"| {usage.cache_creation_input_tokens:,} | {usage.uncached_input_tokens:,} "
        f"| {dollars(usage.cost_usd)} | {dollars(usage.saved_usd)} |",
        "",
        f"Agent {_code(state.plan.agent)} on {_code(state.plan.model)}, key {_code(state.plan.prefix_key)}",
    ]
    if waiting := [
        open for open in state.calls if open.approval_id and open.approval_id not in state.verdicts
    ]:
        lines += [
            "",
            f"**{len(waiting)} waiting for approval.** Send the update `approve` or `deny` with the id.",
        ]
        lines += ["", "| Call id | Tool | Arguments |", "|---|---|---|"]
        lines += [
            f"| {_code(open.approval_id)} | {_code(open.call.name)} | {_code(open.call.arguments)} |"
            for open in waiting[:SHOWN_APPROVALS]
        ]
    workflow.set_current_details("\n".join(lines))


def _code(text: str, limit: int = 400) -> str:
    """Text that stays text in Markdown."""
    shown = "".join(char if char.isprintable() else " " for char in text[:limit]).translate(_NOT_IN_CODE)
    return f"` {shown}{'…' if len(text) > limit else ''} `"
