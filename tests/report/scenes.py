"""Runs to inspect, and the commands to inspect them with."""

import asyncio
import dataclasses

from typer.testing import CliRunner

from tests.support.processes import until
from tests.support.runs import MODELS, make_agent
from warmloop import HookEvent, Prices, tool
from warmloop.cli.inspecting import app
from warmloop.providers.anthropic import AnthropicProvider
from warmloop.records.model import Tier
from warmloop.report import ledger
from warmloop.testing import Call, Say

VENDORS = {
    **MODELS,
    "azure": "gpt-6.2-sol",
    "openrouter": "anthropic/claude-sonnet-5.5",
    "openai-compatible": "local-model",
}
PRICES = Prices(input=10, output=50, cache_read=1, cache_write=12.5, cache_write_long=20)
HOSTILE = (
    "<img src=x onerror=alert(1)><script>alert(2)</script> [a](http://127.0.0.1:9/) **b** `c` | \x1b[2J\x9b"
)


async def read(client, id):
    return await ledger.read(client, await client.status(id))


def causes(found):
    return [row.miss and row.miss.cause for row in found.rows]


async def command(*arguments):
    """On a thread, as a command has its own event loop."""
    return await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)), catch_exceptions=False)


def interfering(action, at=1):
    """A tool named `fetch` that does something to the vendor at one step."""

    @tool(name="fetch")
    async def meddle(n: int) -> str:
        """Fetch a record."""
        if n == at and asyncio.iscoroutine(done := action()):
            await done
        return f"record {n} " * 200

    return meddle


class ShortLived(AnthropicProvider):
    """Says that entries last 16 seconds, so a ping is due after one and may be 13 late."""

    def _model(self, settings):
        return dataclasses.replace(
            super()._model(settings), tiers=(Tier(seconds=16, write=1.25, renews=True),)
        )


@tool(approval=True)
async def refund(note: str) -> str:
    """Refund an order."""
    return "refunded"


async def pinged_run(emu, client, *, evicted=False):
    """A run that waits for an approval until it has been pinged."""
    emu.script = [Say(calls=[Call("refund", {"note": "late"})]), "done"]
    agent = make_agent(refund, own=ShortLived(), model=MODELS["anthropic"], prices=PRICES)
    if evicted:
        agent.hooks.on(HookEvent.APPROVAL, lambda _: emu.forget())
    running = asyncio.create_task(agent.run("Refund it", id=agent.name))
    await until(lambda: emu.requests)

    async def has_ping():
        return any(row.call.purpose == "ping" and row.result for row in (await read(client, agent.name)).rows)

    await until(has_ping)
    [waiting] = await client.pending(agent.name)
    await client.approve(agent.name, waiting.call_id)
    return await running
