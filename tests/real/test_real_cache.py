"""Real workflows against llama.cpp: a real model behind a real prefix cache, on three protocols."""

import pytest

from tests.support.runs import make_agent, unique

# The first test may install the server and download the model.
pytestmark = [pytest.mark.real, pytest.mark.timeout(1_200)]

PROTOCOLS = {
    "chat-completions": ("openai-compatible", "/v1"),
    "responses": ("openai", "/v1"),
    "messages": ("anthropic", ""),
}
NOTES = "".join(f"Shelf {n} of the library holds {n * 7 % 31 + 2} books.\n" for n in range(70))
FRANCE, ITALY = "What is the capital of France?", "What is the capital of Italy?"


@pytest.fixture(params=PROTOCOLS)
def make(request, llama, temporal):
    """Makes agents that share a long system prompt, which the server has not seen."""
    vendor, path = PROTOCOLS[request.param]
    system = f"{unique('Notes')}:\n{NOTES}You are a helpful assistant. Answer in one short sentence."
    settings = {"model": "smollm2", "base_url": llama.url + path, "system_prompt": system}
    return lambda **own: make_agent(vendor=vendor, **settings | {"max_output_tokens": 100} | own)


@pytest.fixture
def measured(request, llama):
    """Awaits a result, and checks its usage against the server's own count of its work."""

    async def measure(label, pending):
        before = llama.computed()
        result = await pending
        read, total = result.usage.cache_read_input_tokens, result.usage.input_tokens
        print(f"{request.node.callspec.id}, {label}: read {read} of {total} ({read / total:.1%})")
        assert total - read == llama.computed() - before
        return result

    return measure


async def test_a_second_run_reads_the_system_prompt_that_the_first_one_paid_for(make, measured):
    first = await measured("first run", make().run(FRANCE))
    second = await measured("second run", make().run(ITALY))
    assert (first.stop_reason, second.stop_reason) == ("completed", "completed")
    assert "Paris" in first.output and "Rome" in second.output
    assert first.usage.input_tokens > 1_000
    assert first.usage.hit_rate < 0.05
    assert second.usage.hit_rate >= 0.9


async def test_a_second_turn_reads_the_whole_first_request(make, measured):
    async with make().conversation() as chat:
        first = await measured("first turn", chat.send(FRANCE))
        second = await measured("second turn", chat.send(ITALY))
    assert "Rome" in second.output
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens


async def test_a_salt_separates_tenants_on_a_server_that_knows_none(make, measured):
    agent = make(system_prompt=NOTES[:1_000], max_output_tokens=16)
    one, other = unique("tenant"), unique("tenant")
    await agent.run(FRANCE, key_salt=one)
    same = await measured("same tenant", agent.run(ITALY, key_salt=one))
    stranger = await measured("other tenant", agent.run(ITALY, key_salt=other))
    assert same.usage.hit_rate >= 0.9
    assert stranger.usage.hit_rate < 0.1


async def test_a_reply_cut_at_the_output_limit_is_no_answer(make):
    result = await make(system_prompt="", max_output_tokens=16).run("Tell a long story about a fox.")
    assert (result.stop_reason, result.output) == ("max_tokens", None)
    assert result.partial_output
    assert result.usage.output_tokens == 16
