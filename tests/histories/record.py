"""Adds recorded histories for this format version: `python -m tests.histories.record NAME`."""

import asyncio
import contextlib
import gzip
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from tests.support.processes import until
from tests.support.runs import counting, fetch, is_summary, make_agent, serving
from warmloop import Client, Limits, Media, PromptCachePolicy, RunFailed, server, tool
from warmloop.testing import Call, Emulator, Fault, Say

FOLDER = Path(__file__).parent
SYSTEM = "Look the order up before you answer, and quote its id.\n" * 320


def script(prompt):
    first = prompt.messages[0].text
    if first == "Everything" and not prompt.step:
        names = [("quick", {}), ("refund", {}), ("scan", {}), ("helper", {"prompt": "Help"}), ("missing", {})]
        return Say(calls=[Call(name, arguments) for name, arguments in names])
    if first.startswith("Count") or is_summary(prompt):
        return counting(6, size=1_500)(prompt)
    return "An answer"


async def scenes(client, emu):
    tools = [
        fetch,
        tool(name="quick", inline=True)(lambda: "quick"),
        tool(name="refund", approval=True)(lambda: "refunded"),
        tool(name="scan")(lambda: Media.from_bytes(b"%PDF-1.7\n" + bytes(400_000), "application/pdf")),
        make_agent(name="helper", vendor="openai", system_prompt=SYSTEM),
    ]
    limits = Limits(clock_speed=60, ping_margin=240, rollover_events=40)
    agent = make_agent(
        *tools, name="recorded", system_prompt=SYSTEM, limits=limits, context=lambda: "It is noon"
    )
    hour = PromptCachePolicy(ttl_seconds=3_600)
    compacting = make_agent(
        fetch,
        name="compacting",
        vendor="gemini",
        system_prompt=SYSTEM,
        compact_at_tokens=6_000,
        prompt_cache=hour,
    )
    async with serving(client, agent, compacting):
        await client.submit("recorded", "Everything", id="everything", stream_text=True)
        (pending,) = await until(lambda: any(e.ping for e in emu.requests) and client.pending("everything"))
        await client.approve("everything", pending.call_id)
        await client.result("everything")

        emu.fail(Fault.quota(), when=lambda exchange: exchange.prompt.step == 2)
        await client.submit("compacting", "Count", id="resumed", task_queue="recorded")
        with contextlib.suppress(RunFailed):
            await client.result("resumed")
        await client.resume("resumed")
        await client.result("resumed")

        chat = client.conversation("recorded", id="conversation", key_salt="a")
        for prompt in ("Count", "Again"):
            await chat.send(prompt)
        await chat.adopt()
        snapshot = await client.snapshot("conversation")
        await client.result(await client.submit("recorded", "Fork", id="fork", snapshot=snapshot))
        forked = next(exchange for exchange in emu.requests if b"Fork" in exchange.body)

        hold = emu.hold(lambda exchange: exchange.prompt.messages[0].text == "Cancel")
        await client.submit("recorded", "Cancel", id="cancelled")
        await until(hold.reached.is_set)
        await client.cancel("cancelled")
        with contextlib.suppress(RunFailed):
            await client.result("cancelled")
    return {"snapshot": snapshot.model_dump_json(), "fork": forked.body.decode()}


async def record(name):
    with tempfile.TemporaryDirectory() as folder, Emulator(script) as emu:
        os.environ.update(emu.env())
        temporal = await server.start(Path(folder), server.free_port(), server.free_port())
        try:
            client = await Client.connect(target_host=temporal.address, identity="worker")
            recorded = await scenes(client, emu)
            await asyncio.sleep(2)  # For the list to catch up.
            histories = [history async for history in client.temporal.list_workflows().map_histories()]
        finally:
            os.kill(temporal.pid, signal.SIGKILL)
    recorded["histories"] = [
        {"id": history.workflow_id, "history": history.to_json_dict()} for history in histories
    ]
    # Stack traces name this machine's folders.
    text = json.dumps(
        json.loads(
            json.dumps(recorded),
            object_hook=lambda found: {k: v for k, v in found.items() if k != "stackTrace"},
        )
    )
    with (FOLDER / f"{name}.json.gz").open("xb") as file:
        file.write(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    asyncio.run(record(sys.argv[1]))
