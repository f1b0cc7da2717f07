"""An agent for worker processes. Its name and code version come from the environment."""

import asyncio
import os
from pathlib import Path

from tests.support.runs import SYSTEM, fetch, make_agent
from warmloop import Limits, ToolContext, tool


def note(line):
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(f"{line}\n")


async def gate(name, seconds):
    """Takes its time, and blocks until the test creates this file beside the ledger."""
    await asyncio.sleep(seconds)
    while name and not Path(os.environ["LEDGER"]).with_name(name).exists():
        await asyncio.sleep(0.02)


@tool
async def charge(n: int, wait_for: str = "", seconds: float = 0) -> str:
    """Not safe to repeat."""
    note(f"charge {n}")
    await gate(wait_for, seconds)
    return f"charged {n}"


@tool(idempotent=True)
async def lookup(n: int, context: ToolContext, wait_for: str = "", seconds: float = 0) -> str:
    """Safe to repeat."""
    note(f"lookup {n} {context.idempotency_key}")
    await gate(wait_for, seconds)
    return f"found {n}"


@tool(inline=True)
async def quick(n: int) -> str:
    """Runs in the workflow task."""
    note(f"quick {n}")
    return f"quick {n}"


@tool(approval=True)
async def refund(n: int) -> str:
    """Needs a person."""
    note(f"refund {n}")
    return f"refunded {n}"


def build(name=None, **config):
    limits = Limits.model_validate_json(os.environ.get("LIMITS", "{}"))
    return make_agent(
        *(fetch, charge, lookup, quick, refund),
        name=name or os.environ.get("AGENT"),
        **{"system_prompt": SYSTEM, "limits": limits, "max_steps": 5_000, "compaction": False} | config,
    )


agent = build()
