import os

import pytest

from tests.providers.canned import Canned
from tests.providers.talk import Talk
from warmloop.providers import make_provider
from warmloop.testing import Emulator

VENDOR_VARIABLES = ("ANTHROPIC_", "OPENAI_", "AZURE_", "OPENROUTER_", "GOOGLE_", "GEMINI_", "AWS_")


@pytest.fixture(autouse=True)
def no_real_vendor(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(VENDOR_VARIABLES)]:
        monkeypatch.delenv(name)
    # Anthropic's SDK would find the developer's own profile.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


@pytest.fixture
def emulator(monkeypatch):
    with Emulator(speed=0) as running:
        running.deployments["support"] = "gpt-6.2-sol"
        for name, value in running.env().items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
async def talk(emulator):
    """Opens a conversation with a provider, or with the provider of that name."""
    opened = []

    def open_talk(provider, **options):
        opened.append(make_provider(provider) if isinstance(provider, str) else provider)
        return Talk(opened[-1], **options)

    yield open_talk
    for provider in opened:
        await provider.aclose()


@pytest.fixture
async def canned():
    async with Canned() as server:
        yield server
