"""A user's own provider, as the engine calls it and as the published contract checks it."""

import pytest

from tests.providers.talk import Talk
from warmloop.providers.base import LLMProvider, Reply, Started
from warmloop.providers.errors import CacheRefused, TransientError
from warmloop.records.messages import Message, ToolCall
from warmloop.records.usage import Usage
from warmloop.testing.contract import check_provider

HELLO = Message(role="assistant", content=("Hello.",))


class Plain(LLMProvider):
    def __init__(self, **reply):
        self.reply = Reply(**{"message": HELLO} | reply)

    async def create(self, request):
        return self.reply


class Hinted(Plain):
    async def create(self, request, *, cache=None):
        self.hint = cache
        return self.reply


class Streaming(Plain):
    def __init__(self, *events):
        super().__init__()
        self.events = events

    async def stream(self, request):
        for event in self.events:
            yield event


class Stubborn(Plain):
    async def create(self, request, **options):
        raise CacheRefused("No.", field="marker")


@pytest.mark.parametrize(
    "provider", [Plain(), Hinted(), Streaming(Started(), "Hello.", Reply(message=HELLO))]
)
async def test_any_shape_of_provider_gives_the_same_events_and_passes(provider):
    chat = Talk(provider)
    await chat.send()
    assert chat.events == [Started(), "Hello.", provider.reply]
    assert getattr(provider, "hint", None) == (chat.hint() if isinstance(provider, Hinted) else None)
    await check_provider(provider, "model")


async def test_a_stream_without_a_reply_is_transient_and_keeps_its_usage():
    with pytest.raises(TransientError) as cut:
        await Talk(Streaming(Started(Usage(input_tokens=9)), "Hel")).send()
    assert cut.value.usage.input_tokens == 9


@pytest.mark.parametrize(
    ("provider", "rule"),
    [
        (Plain(usage=Usage(input_tokens=3, cache_read_input_tokens=900)), "whole prompt"),
        (Plain(stop="tool_use"), "there is no call"),
        (
            Plain(message=Message(role="assistant", tool_calls=[ToolCall(id="", name="a", arguments="{}")])),
            "must stop",
        ),
        (Plain(message=Message(role="user")), "must be assistant"),
        (Hinted(cache_fields=("marker",)), "hint.omit may not be sent"),
        (Stubborn(), "although hint.omit names it"),
        (Streaming("Hello.", Reply(message=HELLO)), "begin with Started"),
        (Streaming(Reply(message=HELLO)), "Started and a Reply"),
        (Streaming(Started(), "Bye.", Reply(message=HELLO)), "streamed text"),
    ],
)
async def test_the_contract_names_the_rule_that_was_broken(provider, rule):
    with pytest.raises(AssertionError, match=rule):
        await check_provider(provider, "model")
