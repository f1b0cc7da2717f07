"""Every feature on every vendor is brought to its middle, and then the one worker is killed."""

import asyncio
import itertools
import os

from tests.support import features
from tests.support.processes import until
from tests.support.runs import MODELS, assert_warm, is_summary, model_calls, shown, unique

IN_A_TOOL = ("approval", "mcp", "sub_agent")
FEATURES = (
    *IN_A_TOOL,
    "conversation",
    "snapshot",
    "streaming",
    "structured",
    "media",
    "context",
    "compaction",
    "budget",
)
DONE = "It is done now."


async def drive(client, feature, vendor, id):
    name, queue, prompt = f"{feature}-{vendor}", os.environ["AGENT"], f"{feature} task"
    if feature in ("conversation", "snapshot"):
        chat = client.conversation(name, id=id if feature == "conversation" else None, task_queue=queue)
        await chat.send(prompt)
        if feature == "snapshot":
            chat = client.conversation(name, id=id, task_queue=queue, snapshot=await client.snapshot(chat.id))
        return await chat.send("And again")
    given = [prompt, features.IMAGE] if feature == "media" else prompt
    await client.submit(name, given, id=id, task_queue=queue, stream_text=feature == "streaming")
    if feature == "streaming":
        events = [event async for event in client.events(id)]
        assert shown(events) == [DONE]
    return await client.result(id)


async def test_each_feature_survives_and_keeps_its_prefix(emu, client, workers, ledger, tmp_path):
    emu.script = features.script
    ids = {case: unique() for case in itertools.product(FEATURES, MODELS)}

    def sent(feature, vendor):
        return [e for e in emu.requests if e.vendor == vendor and features.feature_of(e.prompt) == feature]

    holds = [
        emu.hold(
            lambda e, case=case: (
                (features.feature_of(e.prompt), e.vendor) == case and features.is_middle(e.prompt)
            ),
            after_start=True,
        )
        for case in ids
        if case[0] not in IN_A_TOOL
    ]
    first = workers.spawn("-m", "tests.support.features")
    running = {case: asyncio.create_task(drive(client, *case, id)) for case, id in ids.items()}

    def in_the_middle():
        assert not [task.result() for task in running.values() if task.done()]
        assert first.poll() is None, first.log.read_text()
        return (
            all(hold.reached.is_set() for hold in holds)
            and len(ledger()) == 3
            and (tmp_path / "go.reached").exists()
        )

    await until(in_the_middle)
    # Long enough for a heartbeat to tell of the tokens in flight.
    await asyncio.sleep(3)
    first.kill()
    (tmp_path / "go").touch()
    workers.spawn("-m", "tests.support.features")
    for vendor in MODELS:
        await until(lambda vendor=vendor: client.has_worker(ids["approval", vendor]))
        (pending,) = await client.pending(ids["approval", vendor])
        await client.approve(pending.run_id, pending.call_id)

    for (feature, vendor), task in running.items():
        result, exchanges = await task, sent(feature, vendor)
        expected = {"structured": {"n": 1}, "budget": None}.get(feature, DONE)
        assert result.output == expected, (feature, vendor, result)
        calls = await model_calls(client, result.id)
        assert len({call.cache.prefix_key for call, _ in calls}) == 1
        if feature not in IN_A_TOOL:
            cut, again = [exchange for exchange in exchanges if features.is_middle(exchange.prompt)][:2]
            assert cut.body == again.body, (feature, vendor)
        if feature == "compaction":
            exchanges = exchanges[: [is_summary(exchange.prompt) for exchange in exchanges].index(True) + 1]
        if feature == "budget":
            assert (result.stop_reason, result.steps) == ("budget", 3)
        if (feature, vendor) == ("budget", "anthropic"):
            assert result.usage.input_tokens == sum(exchange.input_tokens for exchange in exchanges)
        assert_warm(exchanges)
    assert ledger().count("refund 1") == 3
