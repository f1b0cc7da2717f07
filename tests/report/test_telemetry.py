"""Counters, spans and the log: they add up, and hold no prompt."""

import re
import shutil
import subprocess
import urllib.request

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.report.scenes import read
from tests.support.processes import ROOT, until
from tests.support.runs import SYSTEM, make_agent, tool_loop, unique
from warmloop import server, tool
from warmloop.activities import telemetry
from warmloop.testing import Call, Say

SECRET = "mauve-otter"


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
async def test_a_workers_counters_and_log_agree_with_history(emu, client, workers, tmp_path, monkeypatch):
    name, port, emu.script = unique(), server.free_port(), tool_loop(2)
    hold = emu.hold(lambda exchange: exchange.prompt.step == 1, after_start=True)
    monkeypatch.setenv("AGENT", name)
    main = "from warmloop.cli import main; main()"
    worker = workers.spawn("-c", main, "worker", "tests.support.app:agent", "--metrics", str(port))
    await until(lambda: "worker_started" in worker.log.read_text())
    id = await client.submit(name, SECRET)
    await until(hold.reached.is_set)
    emu.forget()
    hold.release()
    usage = (await client.result(id)).usage
    miss = (await read(client, id)).rows[2].miss

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    scraped = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()

    def counted(metric, label=""):
        found = re.findall(rf"^warmloop_{metric}{{(.*)}} (\d+)$", scraped, re.MULTILINE)
        return sum(int(value) for labels, value in found if label in labels and f'agent="{name}"' in labels)

    assert counted("calls") == 3
    assert counted("tokens", '"read"') == usage.cache_read_input_tokens > 0
    assert counted("tokens", '"written"') == usage.cache_creation_input_tokens
    assert counted("tokens") == usage.input_tokens + usage.output_tokens
    assert counted("cost_microdollars") == pytest.approx(usage.cost_usd * 1e6, abs=1.5)
    assert (counted("misses", "first_write"), counted("misses", "vendor_miss")) == (1, 1)
    assert counted("missed_tokens", "vendor_miss") == miss.tokens
    assert counted("missed_microdollars", "vendor_miss") == round(miss.usd * 1e6)

    [line] = re.findall(r"^jq .*$", (ROOT / "docs/inspecting.md").read_text(), re.MULTILINE)
    shutil.copy(worker.log, tmp_path / "worker.log")
    printed = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(usage.hit_rate)
    assert not any(text in worker.log.read_text() + scraped for text in (SECRET, SYSTEM[:30]))


async def test_spans_follow_the_genai_conventions_and_hold_no_text(emu, client, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # The global provider can be set only once in a process.
    monkeypatch.setattr(telemetry, "_tracer", lambda: provider.get_tracer("warmloop"))

    @tool
    async def broken(text: str) -> str:
        """Fails."""
        raise ValueError(text)

    emu.script = [Say(SECRET, calls=[Call("broken", {"text": SECRET})]), SECRET]
    agent = make_agent(broken)
    result = await agent.run(SECRET)
    first, called, second = spans = exporter.get_finished_spans()
    assert [span.name for span in spans] == [first.name, "execute_tool broken", "chat claude-sonnet-5-6"]
    assert dict(second.attributes).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "anthropic"),
        ("gen_ai.agent.name", agent.name),
        ("gen_ai.conversation.id", result.id),
        ("gen_ai.usage.input_tokens", emu.requests[1].input_tokens),
        ("gen_ai.usage.cache_read.input_tokens", emu.requests[1].read),
        ("gen_ai.usage.cache_creation.input_tokens", emu.requests[1].written),
    }
    assert (called.attributes["error.type"], called.status.is_ok) == ("ValueError", False)
    assert not any(text in span.to_json() for span in spans for text in (SECRET, SYSTEM[:30]))
