import socket
import sys

import pytest

from tests.support.processes import ROOT, until
from tests.support.runs import assert_warm, fetch, make_agent
from warmloop import MCPServer, RunFailed, server
from warmloop.testing import Call, Say

pytestmark = pytest.mark.usefixtures("temporal")

SERVER = str(ROOT / "tests/support/mcp_server.py")


def stdio(order=1, **options):
    return MCPServer.stdio(sys.executable, SERVER, str(order), **options)


async def test_tools_are_sorted_pinned_and_called(emu):
    def script(prompt):
        (photo,) = (name for name in prompt.tools if name.startswith("shop_photo"))
        calls = [Call("add", {"a": 1, "b": 2}), Call("fail", {}), Call("add", {"a": "x"}), Call(photo, {})]
        return [Say(calls=[Call("grow", {})]), Say(calls=calls), "done"][prompt.step]

    emu.script = script
    for order in (1, -1):
        await make_agent(stdio(order), fetch).run("Go")

    first, *rest = emu.requests[0].prompt.tools
    assert (first, rest, len(rest)) == ("fetch", sorted(rest), 7)
    assert all(exchange.json["tools"] == emu.requests[0].json["tools"] for exchange in emu.requests)
    assert emu.requests[3].read == emu.requests[3].input_tokens
    added, failed, bad, photo = emu.requests[2].prompt.messages[-4:]
    assert (added.text, failed.is_error, bad.is_error, list(photo.media)) == ("3", True, True, ["image/png"])
    assert "Out of stock" in failed.text


async def test_a_server_that_dies_gives_an_error_result_and_is_started_again(emu):
    emu.script = [Say(calls=[Call("crash", {})]), Say(calls=[Call("add", {"a": 1, "b": 2})]), "done"]
    await make_agent(stdio()).run("Go")
    assert "outcome unknown" in emu.requests[1].prompt.results[0]
    assert list(emu.requests[2].prompt.results) == ["3"]
    assert_warm(emu.requests)


async def test_http_with_headers_a_prefix_and_an_approval(emu, client, workers):
    port = server.free_port()
    workers.spawn(SERVER, "1", str(port))

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    await until(listening)
    shop = MCPServer.http(
        f"http://127.0.0.1:{port}/mcp", headers={"x-tenant": "a"}, prefix="s_", only=["header"], approval=True
    )
    emu.script, asked = [Say(calls=[Call("s_header", {})]), "done"], []
    async for event in make_agent(shop).stream("Go"):
        if event.event == "approval":
            asked.append(event.data["tool"])
            await client.approve(event.run_id, event.data["call_id"])
    assert (list(emu.requests[0].prompt.tools), asked) == (["s_header"], ["s_header"])
    assert list(emu.requests[1].prompt.results) == ["a"]


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        (lambda: [MCPServer.stdio("no-such-program")], "MCP server is not available.*no-such-program"),
        (lambda: [stdio(approval=["ad"])], "has no tool ad"),
        (lambda: [stdio(), stdio()], "two tools named"),
    ],
)
async def test_a_bad_server_or_option_fails_the_run_by_name(emu, tools, words):
    with pytest.raises(RunFailed, match=words):
        await make_agent(*tools()).run("Go")
