import random

import pytest
from pydantic import BaseModel

from tests.support.runs import MODELS, assert_warm, fetch, filler, make_agent, model_calls, serving, tool_loop
from warmloop import Limits, Media, tool
from warmloop.testing import Call, Say

pytestmark = pytest.mark.usefixtures("temporal")

ROOMY = {"window": 10**9}


def pdf(size):
    return Media.from_bytes(b"%PDF-1.7\n" + random.Random(size).randbytes(size), "application/pdf", "big.pdf")


@pytest.mark.parametrize("inline", [False, True])
async def test_a_three_megabyte_result_is_cut_with_a_note_and_runs_once(emu, inline):
    ran = []
    emu.script = [Say(calls=[Call("dump", {})]), "done"]
    dump = tool(name="dump", inline=inline)(lambda: ran.append(1) or "é" * 1_500_000)
    assert (await make_agent(dump).run("Go")).output == "done"
    (text,) = emu.requests[1].prompt.results
    assert text.count("é") == 50_000
    assert text.endswith("[Cut: this result has 3,000,000 bytes, and only the first 100,000 are shown.]")
    assert ran == [1]


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(("count", "size"), [(1, 3_000_000), (20, 200_000)])
async def test_with_a_higher_cap_large_results_arrive_whole(emulate, client, inline, count, size):
    emu, ran = emulate([Say(calls=[Call("dump", {"n": n}) for n in range(count)]), "done"], **ROOMY), []

    @tool(inline=inline)
    async def dump(n: int) -> str:
        ran.append(n)
        return random.Random(n).randbytes(size // 2).hex()

    agent = make_agent(dump, limits=Limits(tool_result_bytes=4_000_000), compaction=False)
    result = await agent.run("Go")
    expected = [random.Random(n).randbytes(size // 2).hex() for n in range(count)]
    assert (list(emu.requests[1].prompt.results) == expected, sorted(ran)) == (True, list(range(count)))
    assert [m.text for m in (await client.snapshot(result.id)).messages if m.role == "tool"] == expected


async def test_twenty_large_results_complete_with_default_settings(emu):
    emu.script = [Say(calls=[Call("fetch", {"n": n, "size": 200_000}) for n in range(20)]), "done"]
    assert (await make_agent(fetch).run("Go")).output == "done"
    assert all("[Cut:" in text for text in emu.requests[1].prompt.results)


async def test_hundreds_of_calls_in_one_reply_complete(emu):
    emu.script = [Say(calls=[Call("fetch", {"n": n, "size": 900}) for n in range(150)]), "done"]
    await make_agent(fetch).run("Go")
    assert list(emu.requests[1].prompt.results) == [filler(n, 900) for n in range(150)]


async def test_any_python_value_is_a_result(emu):
    class Order(BaseModel):
        z: int
        a: str

    loop = []
    loop.append(loop)
    values = [
        (b"caf\xc3\xa9 \xff", "café \ufffd"),
        (None, "null"),
        (Order(z=1, a="b"), '{"z":1,"a":"b"}'),
        ("half \ud83d", "half \ufffd"),
        ({"name": "half \ud83d"}, "{'name': 'half \\ud83d'}"),
        ({"raw": b"\xff"}, "{'raw': b'\\xff'}"),
        ({"b", "a", "c", 3}, None),
        (loop, "[[...]]"),
    ]
    emu.script = [Say(calls=[Call("give", {"n": n}) for n in range(len(values))]), "done"]

    async def give(n: int):
        return values[n][0]

    assert (await make_agent(give).run("Go")).output == "done"
    for message, (_, text) in zip(emu.requests[1].prompt.messages[-len(values) :], values, strict=True):
        assert not message.is_error
        assert text in (None, message.text)


@pytest.mark.parametrize("vendor", MODELS)
async def test_a_five_megabyte_pdf_works_in_a_prompt_and_in_a_result(emu, client, vendor):
    emu.script = [Say(calls=[Call("scan", {})]), Say(calls=[Call("fetch", {"n": 1})]), "done"]
    given, scanned = pdf(5_000_000), pdf(5_000_001)
    agent = make_agent(fetch, tool(name="scan")(lambda: ["Page 1", scanned]), vendor=vendor)
    # With no cache, every request has to find both in history.
    async with serving(client, agent, cache_bytes=0):
        result = await client.result(await client.submit(agent.name, ["Read this", given]))
    assert result.output == "done"
    assert given.data.encode() in emu.requests[-1].body
    assert scanned.data.encode() in emu.requests[-1].body
    assert_warm(emu.requests)


async def test_results_that_would_burst_the_history_become_errors(emu):
    emu.script, big = [Say(calls=[Call("scan", {})] * 12), "done"], pdf(5_000_000)
    assert (await make_agent(tool(name="scan")(lambda: big)).run("Go")).output == "done"
    assert all("The tool ran, but its result has" in text for text in emu.requests[1].prompt.results)


async def test_a_large_system_prompt_and_a_large_plain_submission_work(emulate, client):
    emu, rendered = emulate(tool_loop(1), **ROOMY), []
    system, prompt = random.Random(1).randbytes(1_300_000).hex(), random.Random(2).randbytes(950_000).hex()
    agent = make_agent(fetch, system_prompt=lambda: rendered.append(1) or system, compaction=False)
    async with serving(client, agent, cache_bytes=0):
        asked = {"agent": agent.name, "prompt": prompt}
        result = await client.temporal.execute_workflow(
            "warmloop.Run", asked, id=agent.name, task_queue=agent.name
        )
    assert (result["output"], rendered) == ("done", [1])
    assert (emu.requests[1].prompt.system == system, emu.requests[1].prompt.last_user == prompt) == (
        True,
        True,
    )


@pytest.mark.parametrize("cache_bytes", [0, 10**9])
async def test_continue_as_new_in_mid_turn_is_unseen_past_two_megabytes(emulate, client, cache_bytes):
    emu = emulate(tool_loop(32, size=90_000), **ROOMY)
    agent = make_agent(fetch, limits=Limits(rollover_events=170), compaction=False)
    async with serving(client, agent, cache_bytes=cache_bytes):
        result = await client.result(await client.submit(agent.name, "Go"))

    assert (result.output, result.steps, len(emu.requests)) == ("done", 33, 33)
    assert len(await (await client.find(result.id)).lineage()) == 3
    assert len({call.cache.prefix_key for call, _ in await model_calls(client, result.id)}) == 1
    assert_warm(emu.requests)


async def test_a_long_run_on_a_large_context_stays_far_from_the_history_limit(emulate, client):
    emu = emulate(tool_loop(100, size=5_000), keep_bodies=False)
    result = await make_agent(fetch, max_steps=200).run(filler("context", 800_000))
    described = await client.temporal.get_workflow_handle(result.id).describe()
    assert result.output == "done"
    assert emu.requests[0].input_tokens > 200_000
    assert described.raw_info.history_size_bytes < 2_000_000


async def test_a_workers_transcripts_stay_within_their_bytes(emu, client):
    emu.script, sizes = tool_loop(6, size=40_000), []
    agent = make_agent(fetch)
    async with serving(client, agent, cache_bytes=500_000) as plugin:
        agent.hooks.on("llm_request", lambda _: sizes.append(plugin.transcripts.size))
        ids = [await client.submit(agent.name, f"Go {n}") for n in range(8)]
        assert [(await client.result(id)).output for id in ids] == ["done"] * 8
    assert 250_000 < max(sizes) <= 500_000
    assert plugin.transcripts.size == 0


async def test_a_reply_too_large_for_a_payload_goes_back_whole(emu, client):
    emu.script = [Say(filler(1, 64) * 7_000, calls=[Call("fetch", {"n": 1})]), "done"]
    agent = make_agent(fetch, max_output_tokens=128_000)
    async with serving(client, agent, cache_bytes=0):
        result = await client.result(await client.submit(agent.name, "Go"))
    (_, first), _ = await model_calls(client, result.id)
    assert (result.output, first.message.native, first.whole.size > 800_000) == ("done", "", True)
    assert b'"signature"' in emu.requests[1].body
