import asyncio

import pytest
from temporalio.client import WithStartWorkflowOperation, WorkflowUpdateFailedError
from temporalio.common import WorkflowIDConflictPolicy

from tests.support.processes import until
from tests.support.runs import (
    MODELS,
    SYSTEM,
    assert_warm,
    fetch,
    filler,
    make_agent,
    model_calls,
    serving,
    unique,
)
from warmloop import Client, ConfigError, Limits, PromptCachePolicy, RunFailed, Snapshot
from warmloop.errors import Rejected
from warmloop.testing import Call, Fault, Say

pytestmark = pytest.mark.usefixtures("temporal")


def echo(prompt):
    return f"You said {prompt.last_user[:20]}"


def fetch_then_echo(prompt):
    return echo(prompt) if prompt.results else Say(calls=[Call("fetch", {"n": prompt.step, "size": 400})])


async def test_fifty_turns_with_a_new_worker_for_each_read_95_percent(emu):
    emu.script, rendered, id, name = echo, [], unique(), unique()

    def system():
        rendered.append(1)
        return f"{SYSTEM} Rendered {len(rendered)} times."

    results = []
    for turn in range(50):
        async with make_agent(name=name, system_prompt=system).conversation(id=id) as chat:
            results.append(await chat.send(f"{turn}: {filler(turn, 300)}"))
    total = sum((result.usage for result in results[1:]), results[0].usage)
    assert total.input_tokens == sum(exchange.input_tokens for exchange in emu.requests)
    assert total.hit_rate >= 0.95
    assert (rendered, len(emu.requests[-1].prompt.messages)) == ([1], 99)


async def test_early_turns_queue_and_a_repeated_id_is_answered_once(emu, client):
    emu.script, agent, hold = echo, make_agent(), emu.hold()
    async with serving(client, agent):
        chat = client.conversation(agent.name)
        other = (await Client.connect()).conversation(agent.name, id=chat.id)
        first = asyncio.create_task(chat.send("one", turn_id="1"))
        await until(hold.reached.is_set)
        early = asyncio.gather(
            other.send("two", turn_id="2"), other.send("one", turn_id="1"), chat.send("two", turn_id="2")
        )
        await asyncio.sleep(0.3)
        hold.release()
        outputs = [
            result.output[9:] for result in (await first, *await early, await chat.send("one", turn_id="1"))
        ]
        await chat.end()
        total = await client.result(chat.id)
        with pytest.raises(Rejected, match="is closed"):
            await chat.send("three")
    assert outputs == ["one", "two", "one", "two", "one"]
    assert (len(emu.requests), total.steps) == (2, 2)


async def test_a_plain_client_takes_turns(emu, client):
    emu.script, agent, id = echo, make_agent(), unique()

    async def turn(asked):
        start = WithStartWorkflowOperation(
            "warmloop.Conversation",
            {"agent": agent.name},
            id=id,
            task_queue=agent.name,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        return await client.temporal.execute_update_with_start_workflow(
            "turn", asked, start_workflow_operation=start
        )

    async with serving(client, agent):
        assert (await turn({"prompt": "one"}))["output"] == "You said one"
        with pytest.raises(WorkflowUpdateFailedError) as failure:
            await turn({"text": "two"})
        assert "prompt: Field required" in str(failure.value.cause)
        assert (await turn({"prompt": "two"}))["usage"]["cache_read_input_tokens"] > 0


async def test_rollovers_between_and_within_turns_lose_no_turn(emu, client):
    emu.script = lambda prompt: (
        echo(prompt) if prompt.step % 8 == 7 else Say(calls=[Call("fetch", {"n": prompt.step})])
    )
    async with make_agent(fetch, limits=Limits(rollover_events=20)).conversation() as chat:
        results = await asyncio.gather(
            *(chat.send(f"{n} " + filler(n, 2_000), turn_id=str(n)) for n in range(3))
        )
        again = await chat.send("ignored", turn_id="0")
    assert [result.output[9] for result in results] == ["0", "1", "2"]
    assert (again, len(emu.requests)) == (results[0], 24)
    assert len(await (await client.find(chat.id)).lineage()) > 3
    assert_warm(emu.requests)


async def test_a_large_prompt_is_a_turn_like_any_other(emulate):
    emu, text = emulate(echo, window=10**9), filler(1, 64) * 50_000
    async with make_agent(compaction=False).conversation() as chat:
        for _ in range(3):
            await chat.send(text)
    assert [m.text == text for m in emu.requests[2].prompt.messages if m.role == "user"] == [True] * 3


@pytest.mark.parametrize("vendor", MODELS)
async def test_a_snapshot_forks_on_changed_code_and_caches_as_the_original(emu, client, vendor):
    emu.script, name = fetch_then_echo, unique()
    async with make_agent(fetch, vendor=vendor, name=name).conversation(key_salt="a") as chat:
        await chat.send("one")
    saved = (await client.snapshot(chat.id)).model_dump_json()

    changed, last = make_agent(fetch, vendor=vendor, name=name, system_prompt="New"), emu.requests[-1]
    async with changed.conversation(snapshot=Snapshot.model_validate_json(saved)) as fork:
        assert (await fork.send("left")).output == "You said left"
    run = await changed.run("right", snapshot=Snapshot.model_validate_json(saved))
    assert run.output == "You said right"
    for branch in (emu.requests[2:4], emu.requests[4:]):
        assert_warm([last, *branch])
    calls = [call for id in (chat.id, fork.id, run.id) for call, _ in await model_calls(client, id)]
    assert len({(call.cache.prefix_key, call.session) for call in calls}) == 1
    with pytest.raises(ConfigError, match="takes no key_salt"):
        await changed.run("other tenant", snapshot=Snapshot.model_validate_json(saved), key_salt="b")


@pytest.mark.parametrize("vendor", MODELS)
async def test_adoption_says_what_it_loses_and_is_warm_afterwards(emu, vendor):
    emu.script, name, id = fetch_then_echo, unique(), unique()
    async with make_agent(fetch, vendor=vendor, name=name).conversation(id=id) as chat:
        await chat.send("one")
    async with make_agent(fetch, vendor=vendor, name=name, max_steps=7).conversation(id=id) as chat:
        same = await chat.adopt()
        await chat.send("two")
    async with make_agent(fetch, vendor=vendor, name=name, system_prompt=f"New. {SYSTEM}").conversation(
        id=id
    ) as chat:
        await chat.send("three")
        adoption = await chat.adopt()
        assert (await chat.send("four")).output == "You said four"

    assert (same.lost_tokens, same.unsigned_messages, same.prefix_key) == (0, 0, same.previous_prefix_key)
    assert (adoption.lost_tokens, adoption.unsigned_messages) == (emu.requests[5].input_tokens, 12)
    assert [exchange.prompt.system.startswith("New") for exchange in emu.requests] == [False] * 6 + [True] * 2
    assert_warm(emu.requests[:6])
    assert_warm(emu.requests[6:])


async def test_an_idle_conversation_rolls_over_under_repeats_and_its_failed_turn_stays_failed(emu, client):
    emu.fail(Fault.quota(), when=lambda exchange: exchange.prompt.last_user == "two")
    async with make_agent(limits=Limits(rollover_events=30)).conversation() as chat:
        first = await chat.send("one", turn_id="1")
        with pytest.raises(RunFailed):
            await chat.send("two")
        assert [await chat.send("one", turn_id="1") for _ in range(15)] == [first] * 15
        assert (len(await (await client.find(chat.id)).lineage()) > 1, len(emu.requests)) == (True, 2)
        assert (await chat.resume()).stop_reason == "completed"


async def test_a_turn_that_no_worker_takes_obeys_a_timeout(client):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.conversation(unique()).send("Anyone?"), 0.5)


async def test_adopting_the_same_prefix_keeps_the_lifetime_that_auto_chose(emu, client):
    async with make_agent(prompt_cache=PromptCachePolicy(ttl_seconds="auto")).conversation() as chat:
        await chat.send("one")
        await chat.adopt()
    checkpoint, _ = await (await client.find(chat.id)).checkpoint()
    assert checkpoint.state.ttl_seconds == 300
