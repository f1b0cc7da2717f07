"""Uploaded caches and continuations, on the Gemini API and on Vertex."""

import pytest
from google import genai
from google.oauth2.credentials import Credentials

from tests.providers.talk import SYSTEM, both_ways, loop
from warmloop.providers import GeminiProvider
from warmloop.providers.errors import CacheLost, CacheRefused, PermanentError, TransientError
from warmloop.testing import Fault, Say

# The SDK warns about its own aiohttp session.
pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")


@pytest.fixture(params=["api", "vertex"])
async def provider(request, emulator):
    if request.param == "api":
        yield GeminiProvider()
        return
    options = {"base_url": emulator.base_url("gemini"), "retry_options": {"attempts": 5}}
    client = genai.Client(
        vertexai=True,
        project="p",
        location="us-central1",
        credentials=Credentials("made-up-token"),
        http_options=options,
    )
    yield GeminiProvider(client=client)
    await client.aio.aclose()


@both_ways
async def test_an_uploaded_prefix_is_read_from_the_first_call(emulator, talk, provider, streamed):
    emulator.script = loop(2)
    chat = talk(provider, ttl=600, streamed=streamed)
    stored = await provider.store_prefix(chat.request(), "label", 600)
    reply = await chat.turn(stored_cache=stored.name)
    assert [seen.read for seen in emulator.requests] == [stored.tokens] * 3
    assert (reply.cache_fields, reply.lifetime_seconds) == (("cachedContent",), 600)
    assert not emulator.requests[0].json.keys() & {"systemInstruction", "tools"}
    assert (emulator.requests[0].prompt.system, emulator.requests[0].prompt.tools) == (SYSTEM, ["find"])


async def test_a_create_whose_reply_was_lost_is_adopted_and_extended(emulator, talk, provider):
    request = talk(provider).request()
    emulator.fail(Fault.lost_reply(), caches=True, when=lambda seen: seen.method == "POST")
    with pytest.raises(TransientError):
        await provider.store_prefix(request, "label", 100)
    other = await provider.store_prefix(request, "another label", 100)
    stored = await provider.store_prefix(request, "label", 900)
    assert [cache.name for cache in emulator.caches] == [stored.name, other.name]
    assert emulator.caches[0].expires_at == emulator.now() + 900


async def test_a_cache_is_found_on_a_later_page(canned, talk):
    mine = {
        "name": "cachedContents/mine",
        "displayName": "label",
        "usageMetadata": {"totalTokenCount": 5_000},
    }
    canned.play(
        {"cachedContents": [{"displayName": "other"}], "nextPageToken": "a&b="},
        {"cachedContents": [mine]},
        mine,
    )
    chat = talk(canned.provider("gemini"))
    assert (await chat.provider.store_prefix(chat.request(), "label", 60)).tokens == 5_000
    assert [(sent.method, sent.path) for sent in canned.sent[1:]] == [
        ("GET", "/v1beta/cachedContents?pageSize=1000&pageToken=a%26b%3D"),
        ("PATCH", "/v1beta/cachedContents/mine"),
    ]


@both_ways
async def test_a_cache_that_is_gone_is_lost_and_not_a_bad_key(emulator, talk, provider, streamed):
    chat = talk(provider, streamed=streamed)
    stored = await provider.store_prefix(chat.request(), "label", 100)
    await provider.extend_prefix(stored.name, 200)
    emulator.advance(150)
    await chat.send(stored_cache=stored.name)
    await provider.delete_prefix(stored.name)
    await provider.delete_prefix(stored.name)
    with pytest.raises(CacheLost):
        await chat.send(stored_cache=stored.name)
    with pytest.raises(CacheLost):
        await provider.extend_prefix(stored.name, 100)


@pytest.mark.parametrize(
    ("options", "unsupported"),
    [
        ({"system": "Too small."}, False),
        ({"system": "", "tools": ()}, False),
        ({"model": "gemini-4-neon"}, True),
    ],
)
async def test_a_prefix_that_cannot_be_uploaded_is_refused(talk, provider, options, unsupported):
    with pytest.raises(CacheRefused) as refused:
        await provider.store_prefix(talk(provider, **options).request(), "label", 100)
    assert (refused.value.field, refused.value.unsupported) == ("cachedContent", unsupported)


async def test_the_free_tier_is_a_refusal_but_a_bad_key_or_an_outage_is_not(emulator, talk):
    chat = talk("gemini")
    free = {"code": 429, "message": "TotalCachedContentStorageTokensPerModelFreeTier limit exceeded: limit=0"}
    faults = [Fault.raw(429, {"error": free}), Fault.bad_key(), Fault.overloaded()]
    for fault, error in zip(faults, (CacheRefused, PermanentError, TransientError), strict=True):
        emulator.fail(fault, caches=True)
        with pytest.raises(error):
            await chat.provider.store_prefix(chat.request(), "label", 100)


async def test_the_prefix_goes_inline_when_the_cache_cannot_serve(emulator, talk):
    chat = talk("gemini")
    stored = await chat.provider.store_prefix(chat.request(), "label", 100)
    assert (await chat.send(stored_cache=stored.name, forbid_tools=True)).cache_fields == ()
    emulator.fail(Fault.refuse("cachedContent"), times=None)
    assert (await chat.send(stored_cache=stored.name)).cache_fields == ()
    assert chat.omit == ("cachedContent",)
    assert emulator.requests[-1].json["systemInstruction"] == {"parts": [{"text": SYSTEM}]}


async def test_only_vertex_bills_the_upload(talk, provider, request):
    settings = talk(provider, model="gemini-3.1-pro-preview").settings
    assert provider.storage_cost(settings, 100_000, 1_800, created=False) == 0.225
    on_vertex = request.node.callspec.id == "vertex"
    assert provider.storage_cost(settings, 100_000, 1_800, created=True) == (0.425 if on_vertex else 0.225)
    assert provider.storage_cost(talk(provider, model="gemini-helium").settings, 1, 1, created=False) is None


async def test_a_supplied_client_does_not_retry(emulator, talk, provider):
    for sent, fault in enumerate((Fault.server_error(), Fault.disconnect(), Fault.cut_stream()), 1):
        emulator.fail(fault)
        with pytest.raises(TransientError):
            await talk(provider).send()
        assert len(emulator.requests) == sent


@both_ways
async def test_a_continuation_is_finished_inside_the_call(emulator, talk, streamed):
    emulator.script = [Say("One, ", stop="pause"), Say("two, ", stop="pause"), "three."]
    reply = await talk("gemini", streamed=streamed).send()
    assert (reply.stop, reply.message.text) == ("end", "One, two, three.")
    assert reply.usage.input_tokens == sum(seen.input_tokens for seen in emulator.requests)
    assert reply.usage.output_tokens == sum(seen.output_tokens for seen in emulator.requests)


async def test_continuations_are_bounded_and_counted_when_one_fails(emulator, talk):
    emulator.script = [Say("More. ", stop="pause")]
    assert (await talk("gemini").send()).stop == "length"
    assert len(emulator.requests) == 8
    emulator.fail(Fault.overloaded(), when=lambda seen: "continuationToken" in seen.json)
    with pytest.raises(TransientError) as failed:
        await talk("gemini").send()
    assert failed.value.usage.input_tokens == emulator.requests[-2].input_tokens
