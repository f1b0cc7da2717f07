"""What holds for every vendor, through its real SDK."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest
from google.genai import errors

from tests.emulator.talks import EVERY, SYSTEM, tokens
from warmloop.testing import Call, Emulator, Fault, Say

LOOP = [Say("I will look.", [Call("look", {"z": 1, "a": 2}), Call("look")]), "It is in the second drawer."]
SDK_ERRORS = (anthropic.APIError, openai.APIError, errors.APIError, httpx2.TransportError)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(params=EVERY)
def talk_with(request):
    kind, model = EVERY[request.param]
    return lambda emu, **options: kind(emu, model, **options)


@both_ways
def test_a_tool_loop_reads_its_last_prompt_and_shows_the_script_one_form(emu, talk_with, stream):
    emu.script = LOOP
    talk = talk_with(emu, stream=stream)
    assert talk.ask("Where is it?") == "I will look."
    assert (len(talk.calls), talk.read) == (2, 0)
    assert talk.answer("drawer 2") == "It is in the second drawer."
    first, second = emu.requests
    assert (talk.total, talk.read) == (second.input_tokens, second.read)
    assert first.input_tokens - 128 < second.read <= first.input_tokens
    assert len(talk.deltas) > 2 or not stream
    prompt = second.prompt
    assert (prompt.system, prompt.tools, prompt.step) == (SYSTEM, ["look"], 1)
    assert (prompt.last_user, prompt.results) == ("Where is it?", ["drawer 2", "drawer 2"])
    assert [message.role for message in prompt.messages] == ["user", "assistant", "tool", "tool"]
    assert prompt.messages[1].text == "I will look."
    assert [call.arguments for call in prompt.messages[1].calls] == [{"z": 1, "a": 2}, {}]
    talk.ask("Thanks.")
    assert (emu.requests[2].prompt.step, emu.requests[2].dropped_reasoning) == (2, 0)


def test_two_emulators_give_the_same_calls_and_signatures(emu, talk_with):
    with Emulator(LOOP) as other:
        emu.script = LOOP
        for each in (emu, other):
            talk = talk_with(each)
            talk.ask("Where?")
            talk.answer("here")
    assert emu.requests[1].body == other.requests[1].body


def test_another_key_or_an_eviction_misses(emu, talk_with):
    for key in ("a", "b", "a"):
        talk_with(emu, key=key).ask("Hello")
    emu.forget()
    talk_with(emu, key="a").ask("Hello")
    assert [bool(call.read) for call in emu.requests] == [False, False, True, False]


@pytest.mark.parametrize("after_start", [False, True])
def test_an_entry_is_readable_once_its_response_begins(emu, talk_with, after_start):
    hold = emu.hold(after_start=after_start)
    with ThreadPoolExecutor() as pool:
        leader = pool.submit(talk_with(emu, stream=True).ask, "Hello")
        assert hold.reached.wait(30)
        talk_with(emu).ask("Hello")
        assert not leader.done()
        hold.release()
        assert leader.result()
    assert bool(emu.requests[1].read) == after_start


def test_a_call_without_its_result_is_refused(emu, talk_with):
    emu.script = LOOP
    talk = talk_with(emu)
    talk.ask("Where?")
    talk.calls.pop()
    with pytest.raises(SDK_ERRORS, match=r"tool_result|tool output|tool_call_id|function response"):
        talk.answer("here")
    assert emu.requests[-1].status == 400


def test_each_fault_reaches_the_sdk_as_an_error_and_writes_nothing(emu, talk_with):
    faults = {
        Fault.overloaded(): {502, 503, 529},
        Fault.server_error(): {500},
        Fault.rate_limit(retry_after=7): {429},
        Fault.quota(): {400, 402, 429},
        Fault.bad_key(): {400, 401, 403},
        Fault.unknown_model(): {400, 404},
        Fault.bad_request("no {such} thing"): {400},
        Fault.overflow(): {400},
        Fault.disconnect(): {None},
        Fault.raw(418, "<html>"): {418},
    }
    talk = talk_with(emu)
    for fault, statuses in faults.items():
        emu.fail(fault)
        with pytest.raises(SDK_ERRORS):
            talk.ask("Hello")
        assert emu.requests[-1].status in statuses, fault
    talk.ask("Hello")
    assert talk.read == 0


@both_ways
def test_a_cut_reply_is_an_error_but_was_billed(emu, talk_with, stream):
    emu.fail(Fault.cut_stream())
    talk = talk_with(emu, stream=stream)
    with pytest.raises(SDK_ERRORS):
        talk.ask("Hello")
    talk.send()
    assert talk.read


def test_a_prompt_past_the_window_is_refused(talk_with):
    with Emulator(window=10_000) as emu:
        talk = talk_with(emu)
        talk.ask("Hello")
        with pytest.raises(SDK_ERRORS, match=r"too long|context|exceeds the maximum"):
            talk.ask(tokens(1000))


@both_ways
def test_a_neutral_stop_gets_the_vendors_name(emu, talk_with, stream):
    emu.script = [Say("Half an ans", stop="length")]
    talk = talk_with(emu, stream=stream)
    assert talk.ask("Hello") == "Half an ans"
    assert talk.stop in ("max_tokens", "max_output_tokens", "length", "MAX_TOKENS")
