import asyncio
import os
import signal
from pathlib import Path

import pytest

from tests.support.app import build
from tests.support.processes import until
from tests.support.runs import assert_warm, model_calls
from warmloop.errors import RunCancelled
from warmloop.testing import Call, Say

APP = "tests.support.app:agent"
SCRIPT = """
import asyncio, sys
from tests.support.app import agent
print("result:", asyncio.run(agent.run(sys.argv[1], id=sys.argv[2] or None)).id)
"""
LEAVES = """
import asyncio, sys
from tests.support.app import agent, gate
async def main():
    pending = asyncio.create_task(agent.run("Go", id=sys.argv[1]))
    await gate("go", 0)
asyncio.run(main())
"""


async def test_after_a_kill_another_worker_sends_the_same_bytes_and_repeats_no_tool(
    emu, client, workers, ledger
):
    emu.script = [
        Say(calls=[Call("charge", {"n": 1}), Call("quick", {"n": 2})]),
        Say(calls=[Call("quick", {"n": 3})]),
        "done",
    ]
    hold = emu.hold(lambda exchange: exchange.prompt.step == 2, after_start=True)
    first = await workers.start(APP)
    id = await client.submit(os.environ["AGENT"], "Go")
    await until(hold.reached.is_set)
    await workers.start(APP)
    first.kill()

    assert (await client.result(id)).output == "done"
    assert len(emu.requests) == 4
    assert emu.requests[3].body == emu.requests[2].body
    assert emu.requests[3].read == emu.requests[3].input_tokens
    assert sorted(ledger()) == ["charge 1", "quick 2", "quick 3"]


async def test_a_kill_repeats_only_the_tools_that_say_it_is_safe(emu, client, workers, ledger, tmp_path):
    calls = [Call("charge", {"n": 1, "wait_for": "go"}), Call("lookup", {"n": 2, "wait_for": "go"})]
    emu.script = [Say(calls=calls), "done"]
    first = await workers.start(APP, LIMITS='{"heartbeat_timeout": 4}')
    id = await client.submit(os.environ["AGENT"], "Go")
    await until(lambda: len(ledger()) == 2)
    first.kill()
    (tmp_path / "go").touch()
    await workers.start(APP)

    await client.result(id)
    charges, (once, again) = sorted(ledger())[:1], sorted(ledger())[1:]
    assert (charges, once) == (["charge 1"], again)
    unknown, found = emu.requests[1].prompt.messages[-2:]
    assert unknown.is_error
    assert "outcome unknown" in unknown.text
    assert found.text == "found 2"


async def test_a_silent_tool_outlives_its_heartbeat_timeout_and_a_sigterm(
    emu, client, workers, ledger, tmp_path
):
    emu.script = [Say(calls=[Call("charge", {"n": 1, "wait_for": "go"})]), "done"]
    first = await workers.start(APP, LIMITS='{"heartbeat_timeout": 4}')
    id = await client.submit(os.environ["AGENT"], "Go")
    await until(ledger)
    first.terminate()
    await asyncio.gather(asyncio.sleep(6), workers.start(APP))
    assert first.poll() is None
    (tmp_path / "go").touch()

    assert (await client.result(id)).output == "done"
    assert list(emu.requests[1].prompt.results) == ["charged 1"]
    assert await asyncio.to_thread(first.wait) == 0


async def test_a_killed_script_rejoins_its_own_run_and_revives_no_other(
    emu, client, workers, ledger, tmp_path
):
    emu.script = [Say(calls=[Call("charge", {"n": 1})]), "done"]
    holds = [emu.hold(lambda exchange: exchange.prompt.step == 1) for _ in range(2)]
    limits = {"LIMITS": '{"heartbeat_timeout": 4}'}
    scripts = [workers.spawn("-c", SCRIPT, prompt, "", **limits) for prompt in ("Mine", "Another")]
    await until(lambda: all(hold.reached.is_set() for hold in holds))
    for script in scripts:
        script.kill()

    again = workers.spawn("-c", SCRIPT, "Mine", "")
    assert await asyncio.to_thread(again.wait) == 0, again.log.read_text()
    assert ledger() == ["charge 1"] * 2
    assert [exchange.prompt.last_user for exchange in emu.requests[4:]] == ["Mine"]
    id = again.log.read_text().split("result: ")[1].strip()
    assert len(await model_calls(client, id)) == 2

    async def still_open():
        return [run.id async for run in client.runs(os.environ["AGENT"], running=True) if run.id != id]

    assert len(await until(still_open)) == 1


async def test_equal_runs_that_are_alive_stay_separate(emu, temporal, ledger):
    agent = build()
    results = await asyncio.gather(*(agent.run("Same") for _ in range(3)))
    results.append(await agent.run("Same"))
    assert len({result.id for result in results}) == len(emu.requests) == 4


@pytest.mark.usefixtures("ledger")
async def test_ctrl_c_cancels_the_run_and_it_can_be_resumed(emu, client, workers):
    emu.script = [Say(calls=[Call("charge", {"n": 1})]), "done"]
    hold, id = emu.hold(lambda exchange: exchange.prompt.step == 1, after_start=True), os.environ["AGENT"]
    script = workers.spawn("-c", SCRIPT, "Go", id)
    await until(hold.reached.is_set)
    script.send_signal(signal.SIGINT)
    await asyncio.to_thread(script.wait)

    assert (await client.status(id)).status == "cancelled"
    assert (await build().resume(id)).output == "done"
    assert_warm(emu.requests)


@pytest.mark.usefixtures("ledger")
async def test_a_program_that_ends_with_a_run_pending_exits_and_cancels_it(emu, client, workers):
    hold, id = emu.hold(), os.environ["AGENT"]
    script = workers.spawn("-c", LEAVES, id)
    await until(hold.reached.is_set)
    Path(os.environ["LEDGER"]).with_name("go").touch()
    assert await asyncio.to_thread(script.wait) == 0, script.log.read_text()
    with pytest.raises(RunCancelled):
        await build().run("Go", id=id)
