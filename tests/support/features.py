"""An agent for each feature on each vendor, all on one task queue, and the script that drives them."""

import asyncio
import itertools
import os
import sys

from pydantic import BaseModel

from tests.support.app import lookup, refund
from tests.support.processes import ROOT
from tests.support.runs import MODELS, counting, fetch, is_summary, make_agent
from warmloop import Budget, MCPServer, Media, serve, tool
from warmloop.testing import Call, Say

IMAGE = Media.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(2_000), "image/png")
PDF = Media.from_bytes(b"%PDF-1.7\n" + bytes(2_000_000), "application/pdf", "a.pdf")


class Answer(BaseModel):
    n: int


def agents():
    ticks = itertools.count()
    shop = MCPServer.stdio(sys.executable, str(ROOT / "tests/support/mcp_server.py"), "1", idempotent=True)
    for vendor in MODELS:
        child = make_agent(lookup, vendor=vendor, name=f"child-{vendor}")
        for feature, (tools, config) in {
            "conversation": ([fetch], {}),
            "snapshot": ([fetch], {}),
            "approval": ([refund], {}),
            "streaming": ([fetch], {}),
            "structured": ([fetch], {"output_type": Answer}),
            "media": ([fetch, tool(name="scan")(lambda: ["Scanned", PDF])], {}),
            "mcp": ([shop], {}),
            "sub_agent": ([child], {}),
            "context": ([fetch], {"context": lambda: f"Time {os.getpid()}.{next(ticks)}"}),
            "compaction": ([fetch], {"compact_at_tokens": 9_000}),
            "budget": ([fetch], {"budget": Budget(steps=3)}),
        }.items():
            agent = make_agent(*tools, vendor=vendor, name=f"{feature}-{vendor}", **config)
            agent.task_queue = os.environ["AGENT"]
            yield agent


def feature_of(prompt):
    return prompt.messages[0].text.split()[0]


def script(prompt):
    feature, go = feature_of(prompt), os.environ["LEDGER"].replace("ledger", "go")
    one_call = {
        "approval": Call("refund", {"n": 1}),
        "mcp": Call("wait", {"path": go}),
        "sub_agent": Call(prompt.tools[0], {"prompt": "child task"}),
        "child": Call("lookup", {"n": 1, "wait_for": "go"}),
        "media": Call("scan", {}),
    }
    if feature in one_call:
        return "It is done now." if prompt.step else Say(calls=[one_call[feature]])
    if feature in ("compaction", "budget"):
        return counting(6, answer="It is done now.")(prompt)
    if feature == "structured":
        return ["Not JSON", '{"n": 1}'][prompt.step]
    return "It is done now." if prompt.step % 2 else Say(calls=[Call("fetch", {"n": 1})])


def is_middle(prompt):
    """The request that is in flight when the worker dies, for the features that are not in a tool then."""
    feature = feature_of(prompt)
    if feature == "compaction":
        return is_summary(prompt)
    return prompt.step == (3 if feature in ("conversation", "snapshot") else 1)


if __name__ == "__main__":
    asyncio.run(serve(*agents()))
