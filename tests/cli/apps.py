"""Agents and a codec for the command to load. The emulated model does what each prompt's first word says."""

import os

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from warmloop import Agent, AgentConfig, tool
from warmloop.testing import Call, Say

HOSTILE = "\x1b]0;title\x07\x1b[31m[bold]red[/nothing]\r\x9b2J\u202e"
SHOWN = r"\x1b]0;title\x07\x1b[31m[bold]red[/nothing]\r\x9b2J\u202e"
ODD_CALL_ID = "-x_1"


@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


@tool(idempotent=True)
def shout(text: str) -> str:
    """Print a text, and fail."""
    print("a tool's own print")
    raise ValueError(text)


agent = Agent(
    "desk",
    config=AgentConfig(model="claude-sonnet-5-6", system_prompt="Serve the desk.\n" * 300),
    tools=[refund, shout],
    task_queue=os.environ.get("DESK_QUEUE"),
)
parent = Agent("boss", config=AgentConfig(model="claude-sonnet-5-6"), tools=[agent])


def script(prompt):
    word, _, rest = prompt.last_user.partition(" ")
    if prompt.results:
        return f"result: {prompt.results[0]}"
    if word == "refund":
        return Say(calls=[Call("refund", {"order": rest}, id=ODD_CALL_ID)])
    if word == "shout":
        return Say(rest, calls=[Call("shout", {"text": rest})])
    if word == "delegate":
        return Say(calls=[Call("desk", {"prompt": rest})])
    return f"turn {sum(message.role == 'user' for message in prompt.messages)}: {prompt.last_user}"


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"reversed"}, data=p.SerializeToString()[::-1]) for p in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(p.data[::-1]) if p.metadata["encoding"] == b"reversed" else p for p in payloads
        ]


codec = Reversing()


def make_codec():
    return Reversing()
