"""What is read from history: every call, and totals that equal the run's own."""

import asyncio
import json
import uuid

import pytest

from tests.report.scenes import VENDORS, causes, pinged_run, read
from tests.support.processes import until
from tests.support.runs import SYSTEM, fetch, make_agent, tool_loop, unique
from warmloop import Limits, PromptCachePolicy, RunFailed
from warmloop.activities.history import Run
from warmloop.report import text
from warmloop.report.requests import body
from warmloop.testing import Call, Fault, Say


def expire(monkeypatch, *gone):
    """Runs or ids answer as they do after retention. A real deletion takes the server half a minute."""
    find = Run.find

    async def find_or_fail(client, workflow_id, run_id=None):
        return await find(
            client, workflow_id, str(uuid.uuid4()) if {workflow_id, run_id} & {*gone} else run_id
        )

    monkeypatch.setattr(Run, "find", find_or_fail)


async def test_it_follows_continue_as_new_and_sub_agents_and_says_what_retention_took(
    emu, client, monkeypatch
):
    child = make_agent(fetch, name=unique("child"), system_prompt=f"Child. {SYSTEM}")

    def script(prompt):
        if prompt.system.startswith("Child") or prompt.step != 2:
            return tool_loop(1 if prompt.system.startswith("Child") else 3)(prompt)
        return Say(calls=[Call(child.name, {"prompt": "Look"})])

    emu.script = script
    result = await make_agent(fetch, child, limits=Limits(rollover_events=20)).run("Go")
    found, runs = await read(client, result.id), await (await client.find(result.id)).lineage()
    assert len(runs) > 1
    assert [row.result.usage.input_tokens for row in found.rows] == [e.input_tokens for e in emu.requests]
    assert causes(found) == ["first_write", None, None, "first_write", None, None]
    assert text.call_name(found, found.rows[3]) == f"~{child.name}-3.0 step 1"
    assert found.usage == result.usage

    child_id = found.rows[3].run.workflow_id
    expire(monkeypatch, runs[0].run_id, child_id)
    rest = await read(client, result.id)
    assert causes(rest) == [None, None]
    assert rest.usage == result.usage
    said = "\n".join(text.lines(rest))
    assert f"Retention has taken steps 1 to 2 of {result.id}" in said
    assert f"Retention has taken sub-agent run {child_id}" in said
    assert await body(rest.rows[-1]) == emu.requests[-1].body


async def test_a_failed_call_shows_its_hint_and_what_its_attempts_were_billed(emu, client):
    emu.script, agent = tool_loop(1), make_agent(fetch)
    emu.fail(Fault.cut_stream(), when=lambda exchange: exchange.prompt.step == 1)
    emu.fail(Fault.bad_request("No such luck"), when=lambda exchange: exchange.prompt.step == 1)
    with pytest.raises(RunFailed):
        await agent.run("Go", id=agent.name)
    failed = (await read(client, agent.name)).as_json()["calls"][1]
    assert (failed["status"], failed["usage"]) == ("failed", None)
    assert failed["cache"]["breakpoints"] == ["tools", "system", "message:0", "message:2"]
    assert "No such luck" in failed["error"]
    assert failed["billed"]["input_tokens"] == emu.requests[1].input_tokens > 0

    result = await agent.resume(agent.name)
    found = await read(client, agent.name)
    assert [text.verdict(row)[0] for row in found.rows] == ["first write", "failed", ""]
    assert found.usage == result.usage


async def test_an_open_run_shows_the_call_that_is_not_answered_yet(emu, client):
    agent, hold = make_agent(), emu.hold()
    running = asyncio.create_task(agent.run("Go", id=agent.name))
    try:
        await until(hold.reached.is_set)
        found = await read(client, agent.name)
    finally:
        hold.release()
        await running
    [row] = found.rows
    assert (found.status.status, row.as_json()["status"]) == ("running", "unanswered")
    assert any(row.call.cache.prefix_key[:8] in line and "no answer" in line for line in text.lines(found))
    assert await body(row) == emu.requests[0].body


async def test_each_request_is_built_again_byte_for_byte_with_no_key(emu, client, monkeypatch):
    emu.script = tool_loop(1)
    emu.fail(Fault.refuse("prompt_cache_key"), times=None, when=lambda exchange: exchange.vendor == "azure")
    policy = PromptCachePolicy(ttl_seconds=3_600, key_salt="tenant")
    results = await asyncio.gather(
        *(
            make_agent(
                fetch,
                vendor=vendor,
                model=model,
                model_family=model if vendor == "azure" else None,
                prompt_cache=policy,
                context=lambda: "It is late, é",
            ).run("Go")
            for vendor, model in VENDORS.items()
        )
    )
    for name in emu.env():
        monkeypatch.delenv(name)
    for vendor, result in zip(VENDORS, results, strict=True):
        sent = [e.body for e in emu.requests if e.vendor == vendor and e.status == 200]
        assert [await body(row) for row in (await read(client, result.id)).rows] == sent, vendor
    assert any("cachedContent" in exchange.json for exchange in emu.requests)
    assert any(exchange.status == 400 for exchange in emu.requests)


async def test_a_ping_is_a_call_with_no_miss(emu, client):
    result = await pinged_run(emu, client)
    found = await read(client, result.id)
    assert causes(found) == ["first_write", *[None] * (len(emu.requests) - 1)]
    assert found.usage == result.usage
    assert await body(found.rows[1]) == emu.requests[1].body
    assert json.loads(emu.requests[1].body)["max_tokens"] == 0
