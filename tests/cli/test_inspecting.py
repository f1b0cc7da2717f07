"""`inspect`, `report` and `check` as commands."""

import json
import re
import uuid

import pytest

from tests.cli.apps import Reversing
from tests.report.scenes import HOSTILE, command, refund
from tests.support.processes import until
from tests.support.runs import SYSTEM, fetch, make_agent, raw_inputs, tool_loop, unique
from warmloop import Client, RunFailed, server
from warmloop.testing import Fault

CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")


async def listed(client, *results):
    """The list of runs lags a little behind them."""

    async def closed():
        return {result.id for result in results} <= {run.id async for run in client.runs() if run.closed_at}

    await until(closed)


async def test_inspect_prints_a_table_json_and_a_request(emu, client):
    emu.script = tool_loop(1)
    result = await make_agent(fetch).run("Go")
    hints = [sent["cache"] for sent in await raw_inputs(client, result.id)]

    found = json.loads((await command("inspect", result.id, "--json")).stdout)
    assert all(
        call["cache"].items() >= hint.items() for call, hint in zip(found["calls"], hints, strict=True)
    )
    assert found["usage"] == result.usage.model_dump()
    assert [call["miss"] and call["miss"]["cause"] for call in found["calls"]] == ["first_write", None]

    table, second = (await command("inspect", result.id)).stdout, emu.requests[1]
    key = hints[0]["prefix_key"][:8]
    assert re.search(
        rf"1 +step 2 +\w+ +{key} +tools,system,0,2 +5m +{second.read:,} +{second.written} ", table
    )
    assert f"a saving of ${result.usage.saved_usd:.4f}" in table

    assert (await command("inspect", result.id, "--request", 1)).stdout_bytes == second.body
    for arguments, said in [
        ([result.id, "--request", 2], "There is no call 2"),
        ([result.id, "--json", "--request", 0], "Choose one of"),
        ([result.id, "--html", "/no/such/folder/page.html"], "No such file"),
        (["no-such-run"], "There is no run no-such-run"),
    ]:
        refused = await command("inspect", *arguments)
        assert refused.exit_code and said in refused.stderr


async def test_encrypted_history_needs_its_codec(emu, client):
    agent, codec = make_agent(), f"{__file__}:Reversing"
    result = await agent.run("Go", client=await Client.connect(codec=Reversing()))
    await listed(client, result)
    assert "codec" in (await command("inspect", result.id)).stderr
    assert result.id in json.loads((await command("report", "--json", "--limit", 3)).stdout)["unreadable"]
    found = json.loads((await command("inspect", result.id, "--json", "--codec", codec)).stdout)
    assert found["usage"] == result.usage.model_dump()
    assert (
        await command("inspect", result.id, "--request", 0, "--codec", codec)
    ).stdout_bytes == emu.requests[0].body


async def test_a_vendors_error_stays_text_on_the_terminal(emu, temporal):
    agent = make_agent()
    emu.fail(Fault.bad_request(f"{HOSTILE}\nHit rate 100%"))
    with pytest.raises(RunFailed):
        await agent.run("Go", id=agent.name)
    table = (await command("inspect", agent.name)).stdout
    assert "<script>alert(2)</script>" in table and "\nHit rate 100%" not in table
    assert not CONTROLS.search(table + (await command("inspect", agent.name, "--json")).stdout)


async def test_report_shows_the_text_that_changes_a_key_and_does_not_blame_tenants(emu, client):
    drifting = make_agent(system_prompt=lambda: f"{SYSTEM}\x1b[2J Request {uuid.uuid4()}")
    steady = make_agent()
    for _ in range(2):
        async with make_agent().conversation() as idle:
            await idle.send("It stays open, and is older than the limit reaches")
    drifted = [await drifting.run("Go") for _ in range(3)]
    await listed(client, *drifted, *[await steady.run("Go", key_salt=salt) for salt in "aab"])

    agents = {
        one["agent"]: one
        for one in json.loads((await command("report", "--json", "--limit", 6)).stdout)["agents"]
    }
    assert agents[steady.name]["drift"] is None
    assert [(key["runs"], key["hit_rate"] > 0.4) for key in agents[steady.name]["keys"]] == [
        (1, False),
        (2, True),
    ]
    found = agents[drifting.name]
    assert found["usage"]["cost_usd"] == pytest.approx(sum(result.usage.cost_usd for result in drifted))
    assert [(miss["cause"], miss["calls"]) for miss in found["misses"]] == [("first_write", 3)]

    said = (await command("report", "--agent", drifting.name, "--hours", 1)).stdout
    assert "The key changes from run to run, so runs share no cache: 3 keys in 3 runs." in said
    assert re.search(r"system prompt, at character [\d,]+: '….*Request .*' became '….*Request ", said)
    assert steady.name not in said and not CONTROLS.search(said)
    assert "No run" in (await command("report", "--agent", drifting.name, "--hours", 0)).stdout


APP = '''
import time
from warmloop import Agent, AgentConfig, Budget

def fetch(n: int) -> str:
    """Fetch a record."""

print("importing")
rules = "Be careful. " * 400
clock = Agent("clock", config=AgentConfig(system_prompt=lambda: f"{rules}It is {int(time.time())}."))
shuffled = Agent("shuffled", config=AgentConfig(system_prompt=rules + " ".join(set("abcdefghijkl"))))
short = Agent("short", config=AgentConfig(system_prompt="Be brief."))
renamed = Agent(f"agent-{time.time_ns()}", description="Helps.")
config = AgentConfig(system_prompt=rules, budget=Budget(usd=1))
agent = Agent("parent", config=config, tools=[clock, shuffled, short, renamed.as_tool(name="other")])
'''


async def test_check_finds_a_clock_and_a_sets_order_with_no_key_and_starts_no_server(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    checked = await command("check", f"{tmp_path}/app.py:agent")
    parent, clock, shuffled, _, short, renamed, runs = checked.stdout.splitlines()
    assert checked.exit_code == 1
    assert parent.startswith("ok: parent: key ")
    assert re.match(r"FAILED: clock: .* system prompt, at character 4,81\d: '….*It is \d+\.' became", clock)
    assert re.match(r"FAILED: shuffled: .* system prompt, at character 4,80\d", shuffled)
    assert short.startswith("warning: short: the prefix is probably below the model's minimum of 512 tokens")
    assert re.match(r"FAILED: agent-\d+: another process has no agent of this name", renamed)
    assert "no Temporal server" in runs
    assert not (server.home() / "temporal.db").exists()


async def test_check_lists_open_runs_that_have_a_tool_which_the_code_lost(emu, temporal, tmp_path):
    name = unique()
    (tmp_path / "app.py").write_text(f"{APP}agent = Agent({name!r}, tools=[fetch])")
    ids = []
    for tools in ([fetch, refund], [fetch]):
        async with make_agent(*tools, name=name).conversation() as chat:
            await chat.send("Hello")
            ids.append(chat.id)
    checked = await command("check", f"{tmp_path}/app.py:agent")
    assert checked.exit_code == 0
    assert f"warning: {name}: open run {ids[0]} has tools that this code lacks: refund\n" in checked.stdout
    assert ids[1] not in checked.stdout


async def test_check_says_why_an_agent_cannot_be_loaded(tmp_path, capfd):
    (tmp_path / "app.py").write_text("raise KeyError('DATABASE_URL')")
    assert (await command("check", f"{tmp_path}/app.py:agent")).exit_code == 1
    assert "KeyError: 'DATABASE_URL' (app.py, line 1)" in capfd.readouterr().err
