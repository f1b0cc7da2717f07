"""A conversation that calls a provider as the engine does, with no Temporal."""

import json
from hashlib import sha256

import pytest

from warmloop.providers import PROVIDERS, calling
from warmloop.providers.base import Request
from warmloop.providers.errors import CacheRefused
from warmloop.records.hint import PromptCacheHint
from warmloop.records.messages import Message
from warmloop.records.model import Settings, ToolSpec
from warmloop.testing import Call, Say

SYSTEM = "Answer questions about orders, and look each one up first. " * 400
SCHEMA = '{"type":"object","properties":{"z":{"type":"string"},"a":{"type":"integer"}},"required":["z"]}'
TOOLS = (ToolSpec(name="find", description="Find an order.", parameters=SCHEMA),)
MODELS = {
    "azure": {"model": "support", "model_family": "gpt-6.2-sol"},
    "openai-compatible": {"model": "local"},
}

every_provider = pytest.mark.parametrize("name", PROVIDERS)
both_ways = pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "plain"])


def user(*parts):
    return Message(role="user", content=parts)


def loop(steps, width=1):
    """A script of this many tool steps and then an answer."""
    calls = [[Call("find", {"z": f"{step}.{i}", "a": i}) for i in range(width)] for step in range(steps)]
    return [*(Say(calls=step) for step in calls), Say("It has shipped.")]


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(child, *keys) for key, child in value.items() if key not in keys}
    return [without(child, *keys) for child in value] if isinstance(value, list) else value


class Talk:
    def __init__(
        self,
        provider,
        *,
        streamed=True,
        cache=True,
        history=True,
        ttl=None,
        salt="",
        system=SYSTEM,
        tools=TOOLS,
        session="session-1",
        question="Where is order 17?",
        **settings,
    ):
        self.provider, self.streamed, self.tools, self.session = provider, streamed, tools, session
        self.cache, self.history, self.ttl = cache, history, ttl
        self.tenant = salt and sha256(salt.encode()).hexdigest()
        self.system = f"[{self.tenant[:12]}] {system}" if salt else system
        named = {} if "model" in settings else MODELS.get(provider.name, {"model": provider.default_model})
        self.settings = Settings(provider=provider.name, **named | settings)
        self.traits = provider.traits(self.settings)
        limit = self.settings.max_output_tokens or self.traits.default_output_tokens
        self.settings = self.settings.model_copy(update={"max_output_tokens": limit})
        self.messages = [user(question)]
        self.omit, self.refusals, self.events, self.replies = (), [], [], []

    def request(self, **changes):
        usual = {
            "system": self.system,
            "tools": self.tools,
            "messages": self.messages,
            "session": self.session,
        }
        return Request(settings=self.settings, **usual | changes)

    def hint(self):
        if not self.cache:
            return None
        replies = [i for i, message in enumerate(self.messages) if message.role == "assistant"]
        ends = [i - 1 for i in replies[-1:]] + [len(self.messages) - 1] if self.history else []
        return PromptCacheHint(
            prefix_key=sha256(self.system.encode(errors="replace")).hexdigest(),
            breakpoints=(*(() if self.tenant else ("tools",)), "system", *(f"message:{i}" for i in ends)),
            ttl_seconds=self.ttl,
            tenant=self.tenant,
            omit=self.omit,
        )

    async def send(self, **changes):
        request = self.request(**changes)
        try:
            if not self.streamed:
                return await calling.create(self.provider, request, self.hint())
            self.events = []
            async for event in calling.events(self.provider, request, self.hint()):
                self.events.append(event)
            return self.events[-1]
        except CacheRefused as refused:
            assert refused.field not in self.omit
            self.omit += (refused.field,)
            self.refusals.append(refused)
            return await self.send(**changes)

    async def step(self, result="shipped " * 100, **changes):
        reply = await self.send(**changes)
        self.replies.append(reply)
        said = json.loads(reply.message.compact())
        for i, call in enumerate(said.get("tool_calls", ())):
            call["id"] = call["id"] or f"call_{len(self.messages)}_{i}"
        # Temporal's default converter sorts keys.
        message = Message.model_validate_json(json.dumps(said, sort_keys=True))
        parts = result if isinstance(result, tuple) else (result,)
        results = [Message(role="tool", call_id=c.id, name=c.name, content=parts) for c in message.tool_calls]
        self.messages += [message, *results]
        return reply

    async def turn(self, question=None, **changes):
        self.messages += [user(question)] if question else []
        while (reply := await self.step(**changes)).stop in ("tool_use", "pause"):
            assert len(self.replies) < 50
        return reply
