"""The fixtures and the assertion, as a user's own project gets them."""

import re
import subprocess
import sys

import pytest

from tests.report.scenes import interfering
from tests.support.processes import ROOT
from tests.support.runs import SYSTEM, make_agent, tool_loop
from warmloop.testing import Emulator, assert_cached

APP = f'''
from warmloop import Agent, AgentConfig, LLMProvider
from warmloop.providers import AnthropicProvider

def find_order(order_id: str) -> str:
    """Look up an order."""
    return "shipped"

config = AgentConfig(system_prompt={SYSTEM!r})
agent = Agent("support", config=config, tools=[find_order], provider=AnthropicProvider())

class Own(LLMProvider):
    async def create(self, request):
        raise SystemExit("It was called")
'''
MORE = """
import os, pytest
from app import Own
from warmloop import Agent, AgentConfig, ConfigError

async def test_a_base_url_is_not_followed(warmloop_emulator):
    await Agent(config=AgentConfig(base_url=os.environ["REAL_URL"])).run("Hello")
    assert len(warmloop_emulator.requests) == 1

async def test_an_unknown_provider_is_refused(warmloop_emulator):
    with pytest.raises(ConfigError, match="might call a real vendor"):
        await Agent(provider=Own()).run("Hello")

def test_other_tests_keep_their_environment():
    assert os.environ["ANTHROPIC_API_KEY"] == "a-real-key"
"""


def test_the_documented_test_reaches_neither_the_users_vendor_nor_their_server(tmp_path, monkeypatch):
    [documented] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    for name, source in {"app": APP, "test_documented": documented, "test_more": MORE}.items():
        (tmp_path / f"{name}.py").write_text(source)
    with Emulator() as real:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "a-real-key")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", real.base_url("anthropic"))
        # It is no Temporal server, so a test that went there would fail.
        monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{real.port}")
        monkeypatch.setenv("REAL_URL", real.base_url("anthropic"))
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        options = ["-p", "warmloop", "-p", "asyncio", "--asyncio-mode=auto", f"--basetemp={tmp_path / 'tmp'}"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
        )
    assert "4 passed" in done.stdout, done.stdout + done.stderr
    assert real.requests == []


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, warmloop.testing.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"aiohttp", "pydantic", "temporalio"} & set(loaded.split())


async def test_the_assertion_names_the_cause_and_shows_the_calls(emu, client):
    emu.script = tool_loop(2)
    result = await make_agent(interfering(emu.forget)).run("Go")
    with pytest.raises(AssertionError, match=r"(?s)missed the cache: vendor miss.*step 3.*Hit rate"):
        await assert_cached(result)
    await assert_cached(result.id, allow=["vendor_miss"], min_hit_rate=0.25)
    with pytest.raises(AssertionError, match=r"below 90\.0%"):
        await assert_cached(result, allow=["vendor_miss"], min_hit_rate=0.9)
    with pytest.raises(ValueError, match="from 0 to 1"):
        await assert_cached(result, min_hit_rate=90)
    emu.script = None
    with pytest.raises(AssertionError, match="nothing was read"):
        await assert_cached(await make_agent(system_prompt=f"Another. {SYSTEM}").run("Go"))
