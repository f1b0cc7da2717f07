import asyncio
import random

import pytest

from tests.support.runs import fetch, is_summary, make_agent, tool_loop
from warmloop import Media

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("temporal")]


async def test_a_conversation_takes_far_more_files_than_a_history_holds(emu, client):
    emu.script = lambda prompt: "A summary" if is_summary(prompt) else "Read"
    async with make_agent().conversation() as chat:
        for turn in range(12):
            file = Media.from_bytes(
                b"%PDF-1.7\n" + random.Random(turn).randbytes(5_000_000), "application/pdf"
            )
            assert (await chat.send(["Read this", file])).output == "Read"
            assert file.data.encode() in emu.requests[-1].body
    assert len(await (await client.find(chat.id)).lineage()) > 1
    assert any(is_summary(exchange.prompt) for exchange in emu.requests)


async def test_a_script_runs_two_hundred_agents_at_once(emu):
    emu.script, agent = tool_loop(1), make_agent(fetch)
    results = await asyncio.gather(*(agent.run(f"Go {n}") for n in range(200)))
    assert {result.output for result in results} == {"done"}
