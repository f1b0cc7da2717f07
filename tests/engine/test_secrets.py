import dataclasses
import json
import os
import random

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from structlog.testing import capture_logs
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    PayloadCodec,
    StorageDriver,
    StorageDriverClaim,
    WithSerializationContext,
)

from tests.support.runs import assert_warm, fetch, filler, make_agent, serving, tool_loop, unique
from warmloop import Client, Limits, PromptCachePolicy, RunFailed, WarmloopError, tool
from warmloop.logs import scrub
from warmloop.testing import Call, Fault, Say


class Encryption(PayloadCodec, WithSerializationContext):
    """Each payload opens only under the very context that sealed it."""

    def __init__(self, context=b""):
        self.cipher, self.context = AESGCM(b"k" * 32), context

    def with_context(self, context):
        # The SDK's workflow side does not know an activity's id, so no codec can rely on that.
        return Encryption(repr(vars(context) | {"activity_id": None}).encode())

    async def encode(self, payloads):
        return [self.seal(payload, os.urandom(12)) for payload in payloads]

    def seal(self, payload, nonce):
        data = nonce + self.cipher.encrypt(nonce, payload.SerializeToString(), self.context)
        return Payload(metadata={"encoding": b"binary/encrypted"}, data=data)

    async def decode(self, payloads):
        return [
            Payload.FromString(self.cipher.decrypt(p.data[:12], p.data[12:], self.context))
            if p.metadata["encoding"] == b"binary/encrypted"
            else p
            for p in payloads
        ]


class Shelf(StorageDriver):
    def __init__(self):
        self.payloads = []

    def name(self):
        return "shelf"

    async def store(self, context, payloads):
        self.payloads += payloads
        return [
            StorageDriverClaim({"at": str(n)})
            for n in range(len(self.payloads) - len(payloads), len(self.payloads))
        ]

    async def retrieve(self, context, claims):
        return [self.payloads[int(claim.claim_data["at"])] for claim in claims]


async def stored_bytes(client, id):
    runs = await (await client.find(id)).lineage()
    histories = [
        await client.temporal.get_workflow_handle(id, run_id=run.run_id).fetch_history() for run in runs
    ]
    return b"".join(event.SerializeToString() for history in histories for event in history.events)


async def test_no_key_reaches_history_logs_or_errors(emu, client, monkeypatch):
    key, header, token = "sk-canary-vendor-key", "canary-header-value", "canary-tool-token"
    monkeypatch.setenv("ANTHROPIC_API_KEY", key)
    monkeypatch.setenv("CRM_TOKEN", token)

    def leak() -> None:
        raise RuntimeError(
            f"GET https://bob:canary-password@crm.example/?token=canary-query failed for {token}"
        )

    emu.script = [Say(calls=[Call("leak", {})]), "done"]
    emu.fail(
        Fault.bad_request(f"Bad key {key} with {header}"), when=lambda exchange: exchange.prompt.step == 1
    )
    policy = PromptCachePolicy(key_salt="canary-salt")
    agent, id = make_agent(leak, headers={"x-gateway-key": header}, prompt_cache=policy), unique()
    agent.hooks.on("llm_request", lambda _: leak())
    with capture_logs() as logs, pytest.raises(RunFailed, match="Bad key") as failure:
        await agent.run("Go", id=id)

    assert emu.requests[0].headers["x-gateway-key"] == header
    assert b"canary" not in await stored_bytes(client, id) + emu.requests[1].body
    assert emu.url.encode() not in await stored_bytes(client, id)
    assert "canary" not in f"{failure.value} {logs}"


def test_scrubbing_leaves_ordinary_text_alone():
    text = "Basic plan users get a Bearer token; see https://example.com/a?page=2 or mail bob@example.com"
    assert scrub(text) == text
    assert scrub("Authorization: Bearer abcdefgh12345678") == "Authorization: Bearer [redacted]"


async def test_a_codec_covers_every_path(emulate, temporal):
    def script(prompt):
        if prompt.last_user.startswith("private task"):
            return "private answer " * 200
        calls = [
            Call("fetch", {"n": 1}),
            Call("quick", {}),
            Call("guarded", {}),
            Call(child.name, {"prompt": "private task"}),
        ]
        return Say(calls=calls) if prompt.step < 3 else "private end"

    emu, client = emulate(script, window=10**9), await Client.connect(codec=Encryption())
    child = make_agent()
    quick = tool(name="quick", inline=True)(lambda: "private " * 300)
    guarded = tool(name="guarded", approval=True)(lambda: random.Random(1).randbytes(700_000).hex())
    limits = Limits(rollover_events=20, tool_result_bytes=2_000_000)
    agent = make_agent(
        fetch, quick, guarded, child, limits=limits, compaction=False, context=lambda: "private now"
    )
    emu.fail(Fault.bad_request("private complaint"), when=lambda exchange: exchange.prompt.step == 2)
    id, approved = unique(), set()

    async def follow():
        async for event in client.events(id):
            if event.event == "approval" and event.data["call_id"] not in approved:
                approved.add(event.data["call_id"])
                await client.approve(id, event.data["call_id"])
        return event.data["result"]

    async with serving(client, agent, cache_bytes=0):
        await client.submit(agent.name, "private " * 200_000, id=id, stream_text=True)
        with pytest.raises(RunFailed, match="private complaint"):
            await follow()
        await client.resume(id)
        assert (await follow()).output == "private end"

    stored = await stored_bytes(client, id)
    assert b"private" not in stored
    assert b"Rule 1" not in stored
    assert len((await client.snapshot(id)).messages) > 15
    assert (await client.status(id)).agent == agent.name
    assert_warm([exchange for exchange in emu.requests if exchange.prompt.tools])
    without = await Client.connect()
    for reading in (without.snapshot, without.result):
        with pytest.raises(WarmloopError, match="may need a codec"):
            await reading(id)


async def test_external_storage_takes_the_large_payloads(emu, temporal):
    emu.script, shelf = tool_loop(3, size=90_000), Shelf()
    storage = ExternalStorage(drivers=[shelf], payload_size_threshold=50_000)
    client = await Client.connect(codec=dataclasses.replace(DataConverter.default, external_storage=storage))
    agent = make_agent(fetch)
    async with serving(client, agent, cache_bytes=0):
        result = await client.result(await client.submit(agent.name, "Go"))
    assert list(emu.requests[3].prompt.results) == [filler(2, 90_000)]
    assert len(shelf.payloads) == 3
    assert len(await stored_bytes(client, result.id)) < 80_000


@pytest.mark.parametrize("converter", [DataConverter.default, pydantic_data_converter])
async def test_key_order_survives_history_under_any_converter(emu, temporal, converter):
    def order(z: int, a: int) -> dict:
        return {"z": z, "a": a}

    emu.script = [Say(calls=[Call("order", {"z": 1, "a": 2})])] * 2 + ["done"]
    client, agent = await Client.connect(codec=converter), make_agent(order)
    async with serving(client, agent, cache_bytes=0):
        await client.result(await client.submit(agent.name, "Go"))
    body = json.loads(emu.requests[2].body)
    assert list(body["tools"][0]["input_schema"]["properties"]) == ["z", "a"]
    assert list(body["messages"][1]["content"][-1]["input"]) == ["z", "a"]
    assert_warm(emu.requests)
