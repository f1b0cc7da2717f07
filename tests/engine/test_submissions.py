import pytest
from structlog.testing import capture_logs
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue

from tests.support.processes import until
from tests.support.runs import fetch, make_agent, serving, unique
from warmloop import (
    Agent,
    AgentConfig,
    Client,
    ConfigError,
    Media,
    PromptCachePolicy,
    RunFailed,
    server,
    tool,
)
from warmloop.errors import Rejected, RunNotFound, ServerUnavailable


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Agent(config=AgentConfig(provider="antropic")), "Unknown provider 'antropic'"),
        (lambda: Agent(tools=[fetch, fetch]), "two tools named 'fetch'"),
        (lambda: Agent(tools=[lambda: 1]), "name '<lambda>'"),
        (lambda: Agent(tools=["fetch"]), "A tool is a function"),
        (lambda: Agent("my agent"), "name 'my agent'"),
        (lambda: Agent(output_type=dict), "must be a pydantic model"),
        (lambda: AgentConfig(max_steps=0), "max_steps: Input should be greater than 0"),
        (lambda: AgentConfig(modle="x"), "modle: Extra inputs"),
        (lambda: PromptCachePolicy(ttl_seconds=-5), "1 to 604,800 seconds, not -5"),
        (lambda: tool(inline=True, idempotent=False)(print), "must be idempotent"),
        (lambda: tool(name="any")(lambda *words: 1), "cannot be passed by name"),
        (lambda: Media.from_bytes(b"a,b", "text/csv", "a.csv"), "a.csv is text/csv"),
    ],
)
def test_a_bad_definition_names_its_cause(build, words):
    with pytest.raises(ValueError, match=words):
        build()


async def test_a_missing_key_is_reported_before_any_server_starts(tmp_path):
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
        await make_agent().run("Go")
    assert not (tmp_path / "home").exists()


async def test_a_server_that_is_down_is_named(monkeypatch):
    address = f"127.0.0.1:{server.free_port()}"
    monkeypatch.setenv("TEMPORAL_ADDRESS", address)
    with pytest.raises(
        ServerUnavailable, match=f"Cannot reach Temporal at {address}: the connection was refused"
    ):
        await Client.connect()


async def test_a_malformed_submission_fails_its_run(emu, client):
    agent = make_agent()
    broken = RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b'{"agent": '))
    cases = [
        ([], "one JSON object"),
        (["Hello"], "one JSON object"),
        ([agent.name, "Hello"], "one JSON object"),
        ([broken], "Expecting value"),
        ([{"prompt": "Hello"}], "agent: Field required"),
        ([{"agent": agent.name}], "prompt: Field required"),
        ([{"agent": agent.name, "prompt": " "}], "it is empty"),
        ([{"agent": agent.name, "prompt": 7}], "prompt"),
        ([{"agent": agent.name, "promt": "Hello"}], "promt: Extra inputs"),
        ([{"agent": agent.name, "prompt": "Hello", "v": 2}], "v: Input should be less than or equal to 1"),
        (
            [{"agent": "nobody", "prompt": "Hello"}],
            f"Unknown agent 'nobody'. This worker serves: {agent.name}",
        ),
    ]
    async with serving(client, agent):
        for arguments, words in cases:
            with pytest.raises(WorkflowFailureError) as failure:
                await client.temporal.execute_workflow(
                    "warmloop.Run", args=arguments, id=unique(), task_queue=agent.name
                )
            assert words in str(failure.value.cause)
    assert not emu.requests


async def test_a_plain_client_may_send_half_an_emoji(emu, client):
    agent = make_agent()
    async with serving(client, agent):
        asked = {"agent": agent.name, "prompt": "cut \ud83d" + "x" * 2_000, "metadata": {"name": "\ud83d"}}
        result = await client.temporal.execute_workflow(
            "warmloop.Run", asked, id=unique(), task_queue=agent.name
        )
    assert result["stop_reason"] == "completed"
    assert emu.requests[0].prompt.last_user.startswith("cut \ufffd")


async def test_the_same_id_runs_once(emu, client):
    agent, id = make_agent(), unique()
    async with serving(client, agent):
        await client.submit(agent.name, "Go", id=id)
        await client.submit(agent.name, "Go", id=id)
        first = await client.result(id)
        await client.submit(agent.name, "Go", id=id)
        assert await client.result(id) == first == await agent.run("Go", id=id)
        with pytest.raises(Rejected, match="belongs to another agent"):
            await client.submit("other", "Go", id=id)
    assert len(emu.requests) == 1


async def test_a_submission_without_a_worker_says_so_and_waits(emu, client):
    agent = make_agent()
    with capture_logs() as logs:
        id = await client.submit(agent.name, "Go")
    assert [(log["event"], log["task_queue"]) for log in logs] == [("warmloop.no_worker", agent.name)]
    assert (await client.status(id)).status == "running"
    assert not await client.has_worker(id)
    async with serving(client, agent):
        assert (await client.result(id)).stop_reason == "completed"
    assert (await client.status(id)).status == "completed"


async def test_what_cannot_be_a_run_is_refused_at_once(client):
    with pytest.raises(ConfigError, match="over 16,000,000"):
        await client.submit("any", "x" * 17_000_000, id="never")
    with pytest.raises(ConfigError, match="metadata"):
        await client.submit("any", "Go", metadata={"big": "x" * 9_000}, id="never")
    with pytest.raises(ConfigError, match="metadata"):
        await client.submit("any", "Go", metadata={"odd": object()}, id="never")
    with pytest.raises(ConfigError, match="empty"):
        await client.submit("any", "", id="never")
    with pytest.raises(RunNotFound):
        await client.result("never")


async def test_a_failing_system_prompt_function_fails_the_run_by_name(emu, temporal):
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        await make_agent(system_prompt=lambda: 1 / 0).run("Go")


async def test_an_idle_conversation_does_not_hide_newer_runs(emu, client):
    agent = make_agent()
    async with serving(client, agent):
        first = await client.result(await client.submit(agent.name, "Go"))
        chat = client.conversation(agent.name)
        await chat.send("Go")
        last = await client.result(await client.submit(agent.name, "Go"))

    async def listed():
        runs = [(run.id, run.status) async for run in client.runs(agent.name)]
        return (last.id, "completed") in runs and runs

    assert await until(listed) == [(last.id, "completed"), (chat.id, "running"), (first.id, "completed")]
