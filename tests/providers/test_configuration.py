"""Choosing a provider, and keeping its secrets where they belong."""

import asyncio
import subprocess
import sys
import traceback

import anthropic
import openai
import pytest
from google import genai

from tests.providers.canned import CLASSES, KEY, Answer
from tests.providers.talk import Talk, every_provider
from warmloop import providers
from warmloop.errors import ConfigError
from warmloop.providers import PROVIDERS, infer_provider, make_provider
from warmloop.providers.errors import PermanentError, TransientError
from warmloop.testing import Fault

VARIABLES = {
    "anthropic": "ANTHROPIC_API_KEY",
    "openai": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
    "openrouter": "OPENROUTER_API_KEY",
    "azure": "AZURE_OPENAI_API_KEY",
    "openai-compatible": "OPENAI_COMPATIBLE_BASE_URL",
}


def supplied(name, url):
    if name == "gemini":
        client = genai.Client(
            api_key=KEY,
            http_options={
                "base_url": url,
                "httpx_async_client": anthropic.DefaultAsyncHttpxClient(),
                "retry_options": {"attempts": 3},
            },
        )
    else:
        client = (anthropic.AsyncAnthropic if name == "anthropic" else openai.AsyncOpenAI)(
            api_key=KEY, base_url=url, max_retries=2
        )
    return getattr(providers, CLASSES[name])(client=client)


def test_choosing_a_provider_imports_no_sdk():
    code = (
        "import sys; from warmloop.providers import calling, infer_provider; infer_provider('gpt-6.2-sol');"
        "print(sorted({'anthropic', 'openai', 'google.genai', 'genai_prices'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_a_known_model_implies_its_provider():
    models = (
        "claude-sonnet-5-6",
        "claude-next",
        "gpt-6.2-sol",
        "gemini-flash-latest",
        "anthropic/claude-sonnet-5.5",
    )
    assert [infer_provider(model) for model in models] == [
        "anthropic",
        "anthropic",
        "openai",
        "gemini",
        "openrouter",
    ]
    with pytest.raises(ConfigError, match="'llama-9' implies no provider"):
        infer_provider("llama-9")
    with pytest.raises(ConfigError, match=f"Unknown provider 'claude'.*{PROVIDERS[-1]}"):
        make_provider("claude")


@every_provider
def test_the_variable_that_selects_a_provider_is_named_when_it_is_missing(monkeypatch, name):
    monkeypatch.setenv(VARIABLES[name], " ")
    for choose in (lambda: infer_provider(None), lambda: make_provider(name)):
        with pytest.raises(ConfigError, match=VARIABLES[name]):
            choose()
    monkeypatch.setenv(VARIABLES[name], "http://127.0.0.1:9")
    assert infer_provider(None) == name


@every_provider
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": "made-up\nsecret"}, "API key"),
        ({"base_url": "127.0.0.1:9"}, "must start with http"),
        ({"headers": {"x-team": "a\r\nx-secret: b"}}, "x-team"),
        ({"client": "a client"}, "async client"),
    ],
)
async def test_a_bad_setting_is_named_and_not_echoed(canned, name, options, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        canned.provider(name, **options)
    assert "secret" not in str(raised.value)


@every_provider
async def test_each_host_gets_its_own_key_and_nothing_of_another_vendors(emulator, talk, monkeypatch, name):
    for variable in ("ORG_ID", "PROJECT_ID", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{variable}", "emulated-openai-detail")
    for vendor in ("openai", "anthropic"):
        monkeypatch.setenv(f"{vendor.upper()}_CUSTOM_HEADERS", f"x-{vendor}: emulated-{vendor}-header")
    await talk(make_provider(name, headers={"x-team": "support"})).send()
    headers = emulator.requests[0].headers
    ours = [value for value in headers.values() if "emulated-" in value]
    assert {value.partition("emulated-")[2].rpartition("-")[0] for value in ours} == {name}
    assert headers["x-team"] == "support"


async def test_a_keyless_server_is_not_given_openais_key(emulator, talk, monkeypatch):
    monkeypatch.delenv("OPENAI_COMPATIBLE_API_KEY")
    await talk("openai-compatible").send()
    assert emulator.requests[0].headers["authorization"] == "Bearer unused"


@every_provider
async def test_a_redirect_is_not_followed(canned, name):
    canned.play(Answer("Moved.", 307, headers={"location": f"{canned.url}/elsewhere"}))
    with pytest.raises(PermanentError, match="307"):
        await Talk(canned.provider(name)).send()
    assert len(canned.sent) == 1


@every_provider
@pytest.mark.parametrize("status", [200, 401, 500])
async def test_no_secret_is_in_an_error_or_its_traceback(canned, name, status):
    chat = Talk(canned.provider(name, headers={"x-gateway": "Bearer gateway-token"}), salt="tenant-a")
    secrets = [KEY, "gateway-token", chat.tenant]
    # The last copy of the key lies across the point where a long message is cut.
    canned.play(Answer({"error": {"message": f"You sent {secrets}. ".ljust(1_980, ".") + KEY * 9}}, status))
    with pytest.raises((PermanentError, TransientError)) as raised:
        await chat.send()
    shown = "".join(traceback.format_exception(raised.value))
    assert "You sent" in shown
    assert not any(secret[:10] in shown + chat.provider.account for secret in secrets)


@every_provider
async def test_the_account_follows_the_key_and_the_host(canned, name):
    same, again, *others = (
        canned.provider(name, **options).account
        for options in ({}, {}, {"api_key": "another"}, {"base_url": f"{canned.url}/x"})
    )
    assert same == again
    assert same not in others


@every_provider
async def test_a_supplied_client_makes_one_request_for_one_failure(emulator, talk, name):
    emulator.fail(Fault.server_error(), times=None)
    with pytest.raises(TransientError):
        await talk(supplied(name, emulator.base_url(name))).send()
    assert len(emulator.requests) == 1


@every_provider
@pytest.mark.parametrize("own", [True, False], ids=["own client", "supplied client"])
def test_a_closed_provider_works_on_a_later_event_loop(emulator, name, own):
    chat = Talk(make_provider(name) if own else supplied(name, emulator.base_url(name)), streamed=False)

    async def once():
        reply = await chat.send()
        await chat.provider.aclose()
        return reply.stop

    assert [asyncio.run(once()) for _ in range(2)] == ["end", "end"]


@every_provider
async def test_closing_spares_another_runs_call(emulator, talk, name):
    hold, chat = emulator.hold(after_start=True), talk(name)
    call = asyncio.create_task(chat.send())
    await asyncio.to_thread(hold.reached.wait)
    await chat.provider.aclose()
    hold.release()
    assert (await call).stop == "end"


@pytest.mark.parametrize("is_async", [True, False])
async def test_azure_fetches_an_entra_token_for_each_call(emulator, talk, is_async):
    tokens = ["entra-token-2", "entra-token-1"]

    async def fetch():
        return tokens.pop()

    chat = talk(providers.AzureProvider(api_key=fetch if is_async else tokens.pop))
    await chat.send()
    await chat.send()
    assert [seen.headers["authorization"] for seen in emulator.requests] == [
        "Bearer entra-token-1",
        "Bearer entra-token-2",
    ]
    assert "entra-token-2" in chat.provider.secrets()
    with pytest.raises(PermanentError, match="No token could be fetched"):
        await chat.send()


def test_geminis_lifetime_comes_from_the_argument_and_then_the_variable(emulator, monkeypatch):
    assert providers.GeminiProvider().default_ttl_seconds is None
    monkeypatch.setenv("GEMINI_PROMPT_CACHE_TTL", "600")
    assert providers.GeminiProvider().default_ttl_seconds == 600
    assert providers.GeminiProvider(prompt_cache_ttl=90).default_ttl_seconds == 90
    for bad in ("0", "-5", "soon", "1.5", "9999999"):
        monkeypatch.setenv("GEMINI_PROMPT_CACHE_TTL", bad)
        with pytest.raises(ConfigError, match="GEMINI_PROMPT_CACHE_TTL"):
            providers.GeminiProvider()


async def test_a_model_id_cannot_change_geminis_path(canned):
    with pytest.raises(PermanentError, match="not a Gemini model id"):
        await Talk(canned.provider("gemini"), model="../cachedContents#").send()
    assert canned.sent == []
