"""The pure parts, on counts that real vendors give and the emulator does not."""

import random

import pytest

from tests.support.runs import fetch, make_agent
from warmloop import Usage
from warmloop.cache.diagnosis import diagnose
from warmloop.hosting import HostedAgent
from warmloop.records.calls import Dropped, HintFate, ModelCall, ModelResult
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Message
from warmloop.records.model import Settings, ToolSpec
from warmloop.records.plan import PinRequest
from warmloop.records.run import LastRequest
from warmloop.records.transcript import Cursor, Definition, Head, Ref
from warmloop.report.difference import first_difference


@pytest.fixture
async def judge(emu):
    hosted = {vendor: HostedAgent(make_agent(fetch, vendor=vendor)) for vendor in ("anthropic", "gemini")}

    async def judge(before, now, *, vendor="anthropic", gap=1, ttl=None, tail="", unsigned=0, **result):
        """Each of `before` and `now` is the whole prompt, the read and the write."""
        plan, _ = await hosted[vendor].pin(PinRequest(agent="a"))
        hint = PromptCacheHint(prefix_key="k", breakpoints=("system", "message:0"), ttl_seconds=ttl)
        prompt = Cursor(definition="d", base=Head(count=3), new=(Ref(digest="", size=400, tokens=100),))
        call = ModelCall(cache=hint, step=2, agent="a", prompt=prompt, session="", tail=tail)
        last = before and LastRequest(
            call=call, usage=usage(*before), lifetime_seconds=300, started_at=0, touched_at=0
        )
        later = prompt.model_copy(update={"base": Head(count=4), "unsigned": unsigned})
        fields = {"cache": HintFate(applied=("cache_control",)), "input_price": 2.0} | result
        answer = ModelResult(
            stop="end", usage=usage(*now), message=Message(role="user"), started_at=gap, **fields
        )
        return diagnose(plan, call.model_copy(update={"prompt": later}), answer, last, gap)

    return judge


def usage(prompt, read, written):
    return Usage(input_tokens=prompt, cache_read_input_tokens=read, cache_creation_input_tokens=written)


async def test_rounding_is_no_miss_and_a_token_more_is_one(judge):
    assert await judge((9_003, 0, 9_000), (9_103, 9_000, 100)) is None
    assert await judge((9_000, 0, 0), (9_100, 6_950, 0), vendor="gemini") is None
    assert (await judge((9_000, 0, 0), (9_100, 6_949, 0), vendor="gemini")).tokens == 2_051


async def test_the_vendors_own_reason_is_used_unless_a_gap_or_a_tail_explains_it(judge):
    counts = (9_000, 0, 9_000), (9_100, 0, 9_100)
    miss = await judge(*counts, diagnostic="tools_changed")
    assert (miss.cause, miss.detail) == ("prefix_changed", "the vendor says tools_changed")
    assert (await judge(*counts, diagnostic="tools_changed", gap=301)).detail == "a gap of 5m 1s; lifetime 5m"
    assert (await judge(*counts, diagnostic="messages_changed", tail="It is late")).cause == "vendor_miss"
    assert (await judge(*counts, gap=300)).cause == "vendor_miss"


async def test_a_gap_that_a_refused_lifetime_would_have_covered_is_the_refusals(judge):
    counts = (9_000, 0, 9_000), (9_100, 0, 9_100)
    fate = HintFate(applied=("cache_control",), dropped=(Dropped(field="cache_control.ttl", reason=""),))
    found = [(await judge(*counts, ttl=3_600, gap=gap, cache=fate)).cause for gap in (10, 600, 3_601)]
    assert found == ["vendor_miss", "hint_refused", "expired"]


async def test_the_workflow_sees_an_adoption_though_it_has_forgotten_its_last_request(judge):
    miss = await judge(None, (9_100, 0, 9_100), unsigned=4)
    assert (miss.cause, miss.tokens) == ("prefix_changed", 9_000)


async def test_a_miss_is_never_more_than_what_was_not_read(judge):
    rng = random.Random(7)

    def counts():
        prompt = rng.choice([0, rng.randrange(2_000), rng.randrange(50_000)])
        read = rng.choice([0, rng.randint(0, prompt)])
        return prompt, read, rng.choice([0, prompt - read])

    for _ in range(1_000):
        before, now = rng.choice([None, counts(), counts()]), counts()
        if miss := await judge(
            before, now, vendor=rng.choice(["anthropic", "gemini"]), gap=rng.randrange(600)
        ):
            assert 0 < miss.tokens <= now[0] - now[1]
            assert 0 < miss.usd <= miss.tokens * 1.25 * 2 / 1e6


def test_the_first_difference_names_its_part():
    a, b = (ToolSpec(name=name, description="Does it.", parameters="{}") for name in "ab")
    base = Definition(settings=Settings(provider="anthropic", model="m"), system="Be brief.", tools=(a, b))
    changes = {
        ("list of tools", 0): {"tools": (b, a), "system": "Other"},
        ("list of tools", 1): {"tools": (a,)},
        ("parameters of tool b", 1): {"tools": (a, b.model_copy(update={"parameters": "{ }"}))},
        ("system prompt", 9): {"system": "Be brief. "},
        ("setting reasoning_effort", 0): {
            "settings": base.settings.model_copy(update={"reasoning_effort": "low"})
        },
    }
    for where, change in changes.items():
        found = first_difference(base, base.model_copy(update=change))
        assert (found.part, found.offset) == where
    assert first_difference(base, base) is None
