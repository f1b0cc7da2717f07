"""For any transcript, a request extends the one before it and is the same bytes wherever it is built."""

import gc
import json
import random
import tracemalloc

import pytest

from tests.providers.talk import every_provider, user, without
from warmloop.providers import make_provider
from warmloop.records.messages import Media, Message
from warmloop.testing import Call, Say

TEXTS = [
    "",
    " ",
    "plain",
    'a "quote" and \\',
    "zwölf \U0001f69a",
    "\x00\n\u2028",
    "%b %s",
    '"}],"cache_control":',
]
FILES = [Media.from_bytes(b"picture", "image/webp"), Media.from_bytes(b"pages", "application/pdf")]
ARGUMENTS = [{}, {"z": "1", "a": [1.5, None, 2**70]}, {"a": {"y": 1, "b": "é"}}]
LISTS = ("messages", "input", "contents")
MOVING = ("cache_control", "previous_message_id", "prompt_cache_options", "stream", "stream_options")


def content(chance):
    return tuple(chance.choice(TEXTS + FILES) for _ in range(chance.randrange(3)))


def reply(chance):
    calls = [Call("find", chance.choice(ARGUMENTS)) for _ in range(chance.choice([0, 0, 1, 3]))]
    return Say(chance.choice(TEXTS), calls, chance.choice([None] * 5 + ["length"]), chance.random() < 0.7)


def split(exchange):
    """The settings and each message as text, less what moves by design."""
    body = without(exchange.json, *MOVING)
    [items] = [body.pop(key) for key in LISTS if key in body]
    return [json.dumps(body), *map(json.dumps, items)]


@every_provider
@pytest.mark.parametrize("seed", range(3))
async def test_each_request_extends_the_last_and_can_be_rebuilt(emulator, talk, name, seed):
    chance = random.Random(seed)
    chat = talk(name, system="Be brief.", reasoning_effort="low", ttl=chance.choice([None, 3_600]))
    chat.messages = [user(*content(chance))]
    sent = []
    for _ in range(14):
        emulator.script = [reply(chance)]
        chat.streamed = chance.random() < 0.5
        at = len(chat.messages)
        await chat.step(result=content(chance))
        previous, sent = sent, split(emulator.requests[-1])
        assert sent[: len(previous)] == previous
        if chance.random() < 0.3:
            chat.messages[at] = chat.messages[at].model_copy(update={"native": ""})
        chat.messages += [user(*content(chance)) for _ in range(chance.choice([0, 0, 1, 2]))]
    await chat.send()
    chat.provider = talk(make_provider(name)).provider
    chat.messages = [Message.model_validate_json(message.compact()) for message in chat.messages]
    await chat.send()
    assert emulator.requests[-1].body == emulator.requests[-2].body


async def test_an_encoded_message_is_freed_with_the_message(emulator, talk):
    emulator.keep_bodies = False
    chat = talk("anthropic")
    await chat.send()
    tracemalloc.start()
    try:
        await chat.send(messages=[user("word " * 200_000)])
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/warmloop/providers/*")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in ours.traces) < 100_000
