import random

import pytest

from tests.support.runs import make_agent, model_calls, serving
from warmloop import Limits, Media, tool
from warmloop.activities.transcripts import TranscriptError, Transcripts
from warmloop.records.messages import Message
from warmloop.records.transcript import CHUNK_BYTES, Head, Parcel, chunk, chunk_count, join
from warmloop.testing import Call, Say


def text(rng, size):
    unit = "".join(rng.choices('ab "\\\n\t\0é漢😀{}', k=min(size, 50)))
    return (unit * (size // 50 + 1))[:size] + "."


@pytest.mark.parametrize("seed", range(10))
def test_a_parcel_cut_into_chunks_is_the_original(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 900, CHUNK_BYTES // 3]) for _ in range(rng.randrange(6))]
    parcel = Parcel(chain=tuple(Message(role="user", content=(text(rng, size),)) for size in sizes))
    data = parcel.compact()
    assert join([chunk("id", data, index) for index in range(chunk_count(data))]) == parcel


@pytest.mark.parametrize("seed", range(4))
async def test_any_worker_rebuilds_every_request_from_history(emulate, client, seed):
    """Random sizes, inline and regular tools, rollovers and turns, fetched cold and from a stale cache."""
    sizes = [0, 20, 990, 3_000, 400_000]

    def result(n):
        rng = random.Random(n)
        image = [Media.from_bytes(rng.randbytes(900_000), "image/png")] if n % 23 == 0 else []
        return [text(rng, rng.choice(sizes)), *image] if image else text(rng, rng.choice(sizes))

    def script(prompt):
        rng = random.Random(f"{seed} {prompt.step}")
        calls = [
            Call(rng.choice(["slow", "quick", "none"]), {"n": rng.randrange(999)})
            for _ in range(rng.randrange(4))
        ]
        return Say(text(rng, rng.choice(sizes[:4])), calls=calls)

    emu, rng = emulate(script, window=10**9), random.Random(seed)
    tools = tool(name="slow")(result), tool(name="quick", inline=True)(result)
    agent = make_agent(*tools, limits=Limits(rollover_events=25), compaction=False, max_steps=4)
    async with serving(client, agent):
        chat = client.conversation(agent.name)
        for _ in range(4):
            await chat.send(text(rng, rng.choice(sizes)))

    stale, sent = Transcripts(), iter(emu.requests)
    runs = await (await client.find(chat.id)).lineage()
    assert len(runs) > 1
    for run in runs:
        for call, _ in await model_calls(client, chat.id, runs=[run]):
            expected = [(m.role, m.text.replace("\n", ""), len(m.media)) for m in next(sent).prompt.messages]
            cold = await Transcripts().load(run, call.prompt)
            got = [
                (m.role, m.text.replace("\n", ""), sum(not isinstance(part, str) for part in m.content))
                for m in cold.messages
            ]
            assert (got == expected) is True
            if rng.random() < 0.5:
                assert (await stale.load(run, call.prompt) == cold) is True
    assert next(sent, None) is None


async def test_a_transcript_that_history_lacks_is_never_made_up(emu, client):
    result = await make_agent().run("Go")
    ((call, _),) = await model_calls(client, result.id)
    run, head = await client.find(result.id), call.prompt.head
    for wrong in (
        call.prompt.at(Head(count=1, size=head.size, digest="0" * 32)),
        call.prompt.at(head.model_copy(update={"count": 2})),
        call.prompt.model_copy(update={"definition": "0" * 32}),
    ):
        with pytest.raises(TranscriptError):
            await Transcripts().load(run, wrong)
