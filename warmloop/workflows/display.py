"""What the Temporal UI shows: activity summaries and the workflow's live details."""

import re

from temporalio import workflow

from warmloop.cache.diagnosis import duration
from warmloop.records.calls import ModelCall
from warmloop.records.messages import ToolCall
from warmloop.records.model import Traits
from warmloop.records.run import State
from warmloop.records.usage import dollars

SHOWN_APPROVALS = 10

_NOT_IN_A_NAME = re.compile(r"[^\w.-]")
# A word that cannot wrap would run out of sight of whoever approves it.
_UNBROKEN = re.compile(r"\S{40}")
# Whatever could end a code span, or be read as a tag before the span is parsed.
_NOT_IN_CODE = str.maketrans({"`": "\u02cb", "<": "\u2039", ">": "\u203a"})


def request_summary(call: ModelCall, traits: Traits) -> str:
    label = {"step": "step", "summary": "summary at step", "ping": "ping after step"}[call.purpose]
    if (hint := call.cache) is None:
        return f"{label} {call.step} · caching off"
    tier = traits.tier(hint.ttl_seconds)
    seconds = hint.ttl_seconds if hint.stored or tier is None else tier.seconds
    points = " ".join(hint.breakpoints) or "no breakpoints"
    lifetime = duration(seconds) if seconds else "vendor lifetime"
    return f"{label} {call.step} · key {hint.prefix_key[:8]} · {points} · {lifetime}"


def tool_summary(call: ToolCall) -> str:
    return f"tool {_NOT_IN_A_NAME.sub('?', call.name[:64])}"


def show(state: State) -> None:
    """The UI's pane is narrow, clips what is wider and pads no cell, so the table runs downwards."""
    usage, plan = state.usage, state.plan
    figures = {
        "Cost": dollars(usage.cost_usd),
        "Saving": dollars(usage.saved_usd),
        "Steps": f"{state.steps:,}",
        "Tokens read": f"{usage.cache_read_input_tokens:,}",
        "Tokens written": f"{usage.cache_creation_input_tokens:,}",
        "Tokens uncached": f"{usage.uncached_input_tokens:,}",
    }
    lines = [
        f"Agent {_code(plan.agent)} on {_code(plan.model)}, key `{plan.prefix_key[:8]}`",
        "",
        f"| Hit rate | {usage.hit_rate:.0%} |",
        "|:--|--:|",
        *(f"| {name}\u2003\u2003 | {value} |" for name, value in figures.items()),
    ]
    if waiting := [
        open for open in state.calls if open.approval_id and open.approval_id not in state.verdicts
    ]:
        lines += ["", f"**{len(waiting)} waiting for approval.** Send `approve` or `deny` with the id."]
        for open in waiting[:SHOWN_APPROVALS]:
            arguments = _UNBROKEN.sub("\\g<0>\u200b", _code(open.call.arguments))
            lines += ["", f"{_code(open.call.name)} with id {_code(open.approval_id)}: {arguments}"]
    workflow.set_current_details("\n".join(lines))


def _code(text: str, limit: int = 400) -> str:
    """Text that stays text in Markdown."""
    shown = "".join(char if char.isprintable() else " " for char in text[:limit]).translate(_NOT_IN_CODE)
    return f"` {shown}{'…' if len(text) > limit else ''} `"
