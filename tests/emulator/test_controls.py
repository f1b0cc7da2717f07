import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest
from google import genai

from tests.emulator.talks import EVERY, Messages, Responses, tokens
from warmloop.testing import Call, Emulator, Fault, Say
from warmloop.testing.emulator.state import Recent

MODEL = "claude-sonnet-5-6"
HELLO = [{"role": "user", "content": "Hello"}]


async def test_the_environment_points_every_sdk_here(emu, monkeypatch):
    for name, value in emu.env().items():
        monkeypatch.setenv(name, value)
    async with anthropic.AsyncAnthropic() as client:
        await client.messages.create(model=MODEL, max_tokens=100, messages=HELLO)
    openai.OpenAI().responses.create(model="gpt-6.2-sol", input="Hello")
    with genai.Client(vertexai=False) as client:
        client.models.generate_content(model="gemini-4-neon", contents="Hello")
    assert [(call.vendor, call.path) for call in emu.requests] == [
        ("anthropic", "/v1/messages"),
        ("openai", "/v1/responses"),
        ("gemini", "/v1/models/gemini-4-neon:generateContent"),
    ]


def test_a_fault_fires_as_often_as_asked_on_the_requests_that_match(emu):
    emu.fail(Fault.overloaded(), times=2, when=lambda call: call.prompt.last_user == "b")
    emu.fail(Fault.refuse("metadata.user_id"), times=None)
    with httpx2.Client(base_url=emu.base_url("anthropic"), headers={"x-api-key": "k"}) as client:

        def status(words, **extra):
            body = {"model": MODEL, "max_tokens": 100, "messages": [{"role": "user", "content": words}]}
            return client.post("/v1/messages", json=body | extra).status_code

        assert [status(words) for words in ("a", "b", "user_id", "b", "b")] == [200, 529, 200, 529, 200]
        assert [status("a", metadata={"user_id": "u"}) for _ in range(3)] == [400] * 3
        emu.recover()
        assert status("a", metadata={"user_id": "u"}) == 200


def test_closing_releases_a_held_request():
    with ThreadPoolExecutor() as pool:
        with Emulator(["Late."]) as emu:
            hold = emu.hold()
            held = pool.submit(Messages(emu, MODEL).ask, "Hello")
            assert hold.reached.wait(30)
            assert emu.requests[0].status is None
        assert held.result() == "Late."


def test_a_script_that_raises_gives_an_error_that_is_not_retried(emu):
    emu.script = lambda prompt: prompt.results[0]
    with pytest.raises(anthropic.BadRequestError, match="IndexError"):
        Messages(emu, MODEL).ask("Hello")


def test_a_reply_is_cut_at_the_output_limit(emu):
    emu.script = [Say(tokens(100))]
    talk = Messages(emu, MODEL)
    assert (talk.ask("Hello", max_tokens=30), talk.stop) == (tokens(30), "max_tokens")


def test_without_bodies_an_exchange_keeps_its_counts_alone():
    with Emulator(lambda prompt: prompt.last_user, keep_bodies=False) as emu:
        assert Responses(emu, "gpt-6.2-sol").ask("Echo") == "Echo"
    (call,) = emu.requests
    assert (call.body, call.written) == (b"", call.input_tokens)
    with pytest.raises(ValueError, match="keep_bodies=False"):
        _ = call.prompt


def test_a_large_document_fits_a_window_and_a_body_over_32_mb_is_refused(emu):
    def document(size):
        source = {
            "type": "base64",
            "media_type": "application/pdf",
            "data": base64.b64encode(bytes(size)).decode(),
        }
        return [{"type": "document", "source": source}]

    Messages(emu, "claude-haiku-4-5").ask(document(5_000_000))
    assert emu.requests[0].prompt.messages[0].media == ["application/pdf"]
    with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
        Messages(emu, MODEL).ask(document(25_200_000))


def damaged(value, rng):
    """The JSON with one value, at any depth, replaced by one of another shape."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice([None, 7, "", "x", [], [7], {}, {"type": "x"}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    copy[key] = damaged(value[key], rng)
    return copy


@pytest.mark.parametrize("name", ["anthropic", "responses", "openrouter-claude", "deepseek", "gemini"])
def test_a_damaged_body_is_answered_or_refused_and_never_blamed_on_the_script(emu, name):
    emu.script = [Say("Looking.", [Call("look", {"z": 1})]), "Done."]
    kind, model = EVERY[name]
    talk = kind(emu, model, system="Be brief.")
    talk.ask("Go")
    talk.answer("ok")
    good, rng = emu.requests[1], random.Random(name)
    with httpx2.Client(headers={"x-api-key": "k"}) as client:
        for body in ["", "{", *(json.dumps(damaged(good.json, rng)) for _ in range(100))]:
            response = client.post(f"{emu.url}/{good.vendor}{good.path}", content=body)
            assert response.status_code in (200, 400, 404), body
            assert "could not answer" not in response.text, body


def test_a_store_keeps_what_was_used_last_within_its_capacity():
    store = Recent(10)
    store.put(b"a", "a", 4)
    store.put(b"b", "b", 4)
    store.get(b"a")
    store.put(b"c", "c", 4)
    assert [store.get(key) for key in (b"a", b"b", b"c")] == ["a", None, "c"]
