import httpx2
import pytest
from google.genai import errors

from tests.emulator.talks import Gemini, VertexGemini, tokens
from warmloop.testing import Call, Fault, Say

MODEL = "gemini-3.8-flash"
BARE = {"system_instruction": None, "tools": None}


def create(talk, size=5000, **config):
    config = {"system_instruction": tokens(size), "ttl": "600s"} | config
    return talk.client.caches.create(model=talk.model, config=config)


@pytest.mark.parametrize(("added", "shortfall"), [(100, 2050), (2050, 0)])
def test_gemini_4_reuses_the_last_request_whole_only_after_enough_is_added(emu, added, shortfall):
    talk = Gemini(emu, "gemini-4-neon")
    talk.ask("Hello")
    talk.ask(tokens(added))
    assert talk.read == emu.requests[0].input_tokens - shortfall


def test_implicit_caching_has_a_minimum_and_can_be_switched_off(emu):
    small = Gemini(emu, MODEL, system=tokens(4000))
    small.ask("Hello")
    small.ask("More")
    talk = Gemini(emu, MODEL, system=tokens(5000, "y"))
    talk.ask("Hello", cache_control={"mode": "OFF"})
    talk.ask("More")
    assert (small.read, talk.read) == (0, 0)


@pytest.mark.parametrize("kind", [Gemini, VertexGemini])
def test_an_explicit_cache_is_read_until_it_expires_and_turns_implicit_caching_off(emu, kind):
    talk = kind(emu, MODEL)
    cache = create(talk, contents=["Hi"])
    talk.ask(tokens(6000), cached_content=cache.name, **BARE)
    emu.advance(599)
    talk.client.caches.update(name=cache.name, config={"ttl": "120s"})
    emu.advance(119)
    talk.ask("More", cached_content=cache.name, **BARE)
    assert [call.read for call in emu.requests] == [cache.usage_metadata.total_token_count] * 2
    assert emu.requests[0].prompt.system == tokens(5000)
    emu.advance(3600)
    with pytest.raises(errors.ClientError, match=r"403 .*CachedContent not found"):
        talk.ask("More", cached_content=cache.name, **BARE)
    assert emu.token_hours() == pytest.approx(5001 * 719 / 3600)


def test_caches_are_listed_newest_first_in_pages_for_their_owner(emu):
    talk = Gemini(emu, MODEL)
    names = [create(talk, display_name=str(number)).name for number in range(6)]
    talk.client.caches.delete(name=names[1])
    assert [cache.display_name for cache in talk.client.caches.list(config={"page_size": 2})] == list("54320")
    stranger = Gemini(emu, MODEL, key="other")
    assert list(stranger.client.caches.list()) == []
    with pytest.raises(errors.ClientError, match="403"):
        stranger.client.caches.get(name=names[0])
    emu.delete_caches()
    assert [(cache.deleted, cache.live) for cache in emu.caches] == [(True, False)] * 6


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"size": 97}, "total_token_count=97, min_total_token_count=4096"),
        ("gemini-4-neon", {}, "404 .*not supported for createCachedContent"),
        (MODEL, {"http_options": {"api_version": "v1"}}, "404"),
    ],
)
def test_a_cache_that_cannot_be_made_says_why(emu, model, options, message):
    with pytest.raises(errors.ClientError, match=message):
        create(Gemini(emu, model), **options)
    assert emu.caches == []


def test_a_cache_excludes_a_system_prompt_and_other_models(emu):
    name = create(Gemini(emu, MODEL)).name
    with pytest.raises(errors.ClientError, match="can not be used with"):
        Gemini(emu, MODEL).ask("Hello", cached_content=name)
    with pytest.raises(errors.ClientError, match="has to be the same"):
        Gemini(emu, "gemini-3.7-flash").ask("Hello", cached_content=name, **BARE)


def test_a_create_can_succeed_and_lose_its_reply(emu):
    emu.fail(Fault.lost_reply(), caches=True)
    talk = Gemini(emu, MODEL)
    talk.ask("Hello")
    with pytest.raises(httpx2.TransportError):
        create(talk)
    assert [cache.live for cache in emu.caches] == [True]


def test_a_call_needs_its_own_signature_or_the_placeholder(emu):
    emu.script = [Say(calls=[Call("look")]), "Done."]
    talk, vertex = Gemini(emu, MODEL), VertexGemini(emu, MODEL)
    talk.ask("Go")
    vertex.history = talk.history + talk.results("ok")
    with pytest.raises(errors.ClientError, match="Corrupted thought signature"):
        vertex.send()
    part = talk.history[1]["parts"][0]
    part.thought_signature = None
    with pytest.raises(errors.ClientError, match="missing a thought_signature"):
        talk.answer("ok")
    part.thought_signature = b"skip_thought_signature_validator"
    assert talk.send() == "Done."


def test_the_sdk_continues_a_paused_reply(emu):
    emu.script = [Say("One, ", stop="pause"), Say("two, ", stop="pause"), "three."]
    assert Gemini(emu, MODEL).ask("Count") == "One, two, three."


def test_malformed_arguments_end_the_reply(emu):
    emu.script = [Say(calls=[Call("look", '{"z": ')])]
    talk = Gemini(emu, MODEL)
    talk.ask("Go")
    assert (talk.calls, talk.stop) == ([], "MALFORMED_FUNCTION_CALL")


def test_the_retry_delay_is_in_the_body(emu):
    emu.fail(Fault.rate_limit(retry_after=34))
    with pytest.raises(errors.ClientError) as raised:
        Gemini(emu, MODEL).ask("Hello")
    assert raised.value.details["error"]["details"][-1]["retryDelay"] == "34s"
    assert "retry-after" not in raised.value.response.headers
