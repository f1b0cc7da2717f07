"""Agents and scripts for tests, and what history says of their runs."""

import contextlib
import itertools
import json
import uuid

from warmloop import Agent, AgentConfig, HookEvent, WarmloopPlugin, tool
from warmloop.records import names
from warmloop.records.calls import ModelCall, ModelResult
from warmloop.testing import Call, Say
from warmloop.worker import make_worker
from warmloop.workflows.compaction import INSTRUCTION

SYSTEM = "".join(f"Rule {n}: look the order up before you answer, and quote its id.\n" for n in range(300))

# Each binds its reasoning to the prefix, so that an edited transcript is an error or a visible loss.
MODELS = {"anthropic": "claude-sonnet-5-6", "openai": "gpt-6.2-sol", "gemini": "gemini-3.8-flash"}


def unique(stem="agent"):
    return f"{stem}-{uuid.uuid4().hex[:8]}"


def filler(seed, size):
    """Text that repeats nothing."""
    return "".join(uuid.uuid5(uuid.NAMESPACE_OID, f"{seed}.{n}").hex for n in range(size // 32 + 1))[:size]


@tool(idempotent=True)
async def fetch(n: int, size: int = 2_000) -> str:
    """Fetch a record."""
    return filler(n, size)


def make_agent(*tools, vendor="anthropic", name=None, output_type=None, context=None, own=None, **config):
    defaults = {"system_prompt": SYSTEM} if own else {"model": MODELS.get(vendor), "system_prompt": SYSTEM}
    return Agent(
        name or unique(),
        config=AgentConfig(**defaults | ({} if own else {"provider": vendor}) | config),
        tools=tools,
        output_type=output_type,
        context=context,
        provider=own,
    )


def tool_loop(steps, name="fetch", **arguments):
    """Calls a tool at each of these many steps, and then answers."""
    return lambda prompt: (
        Say(calls=[Call(name, {"n": prompt.step} | arguments)]) if prompt.step < steps else "done"
    )


def is_summary(prompt):
    return prompt.last_user.endswith(INSTRUCTION.text)


def counting(steps, size=4_000, answer="done"):
    """A tool loop that counts by its own last call, as compaction takes the earlier ones away."""

    def script(prompt):
        if is_summary(prompt):
            return "So far, so good."
        n = max((call.arguments["n"] + 1 for m in prompt.messages for call in m.calls), default=0)
        return Say(calls=[Call("fetch", {"n": n, "size": size})]) if n < steps else answer

    return script


@contextlib.asynccontextmanager
async def serving(client, *agents, **options):
    """A worker in this process, on the first agent's queue."""
    plugin = WarmloopPlugin(*agents, **options)
    async with make_worker(client, plugin, agents[0].task_queue, shutdown_grace=0):
        yield plugin


async def model_calls(client, id, name=names.MODEL, runs=None):
    """Each finished request's input and result, across continue-as-new and resumes."""
    return [
        (await item.input.read(ModelCall), await item.result.read(ModelResult))
        for run in runs or await (await client.find(id)).lineage()
        async for item in run.forwards()
        if item.name == name and item.result
    ]


async def raw_inputs(client, id, name=names.MODEL):
    """Activity inputs as the Temporal UI gets them."""
    history = await client.temporal.get_workflow_handle(id).fetch_history()
    scheduled = (event.activity_task_scheduled_event_attributes for event in history.events)
    return [
        json.loads(about.input.payloads[0].data) for about in scheduled if about.activity_type.name == name
    ]


async def history_bytes(client, id):
    total = 0
    for run in await (await client.find(id)).lineage():
        described = await client.temporal.get_workflow_handle(id, run_id=run.run_id).describe()
        total += described.raw_info.history_size_bytes
    return total


def assert_warm(exchanges):
    """Each request read the one before it, as far as its vendor allows, and lost no reasoning."""
    answered = [exchange for exchange in exchanges if exchange.status == 200 and not exchange.ping]
    assert len(answered) > 1
    for before, after in itertools.pairwise(answered):
        slack = {"gemini": 1_024, "openai-compatible": 15}.get(after.vendor, 0)
        assert after.read >= before.input_tokens - slack, (after.read, before.input_tokens)
        assert not after.dropped_reasoning


def shown(events):
    """The text of each step, as a user interface would keep it."""
    text = {}
    for event in events:
        if event.event == HookEvent.LLM_TEXT:
            text[event.step] = text.get(event.step, "") + event.data["text"]
        elif event.event == HookEvent.LLM_RETRY:
            text[event.step] = ""
    return list(text.values())
