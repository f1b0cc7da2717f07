import asyncio
import json
import logging
import signal
import subprocess
import sys
import urllib.request

import pytest

from tests.cli import apps
from tests.cli.driving import APP, PATIENCE, Process, error_of, eventually, invoke
from tests.support.runs import unique
from warmloop import server
from warmloop.cli import logs
from warmloop.logs import logger
from warmloop.testing import Emulator, Fault

PLAIN_CLIENT = """
import asyncio, os, sys
from temporalio.client import Client

async def main():
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    asked = {"agent": "desk", "prompt": "plain"}
    result = await client.execute_workflow("warmloop.Run", asked, id=sys.argv[1], task_queue=sys.argv[2])
    assert "warmloop" not in sys.modules
    print(result["output"], result["usage"]["input_tokens"] > 0)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def shared_worker(warmloop_server, tmp_path_factory):
    queue, port = unique("queue"), server.free_port()
    settings = {
        "TEMPORAL_ADDRESS": warmloop_server.address,
        "TEMPORAL_CONFIG_FILE": str(tmp_path_factory.mktemp("profiles") / "none.toml"),
        "DESK_QUEUE": queue,
    }
    options = ["--metrics", port, "--shutdown-grace", 0, "--sticky-timeout", 1, "--cache-bytes", 100_000]
    options += ["--max-activities", 10, "--activities-per-second", 500]
    with Emulator(apps.script) as emu, Process("worker", APP, *options, **settings, **emu.env()) as process:
        process.expect("worker_started")
        process.emu, process.queue, process.port = emu, queue, port
        yield process


@pytest.fixture
def worker(shared_worker, temporal):
    return shared_worker


def submit(worker, prompt, *options, **expected):
    return invoke("submit", "desk", prompt, "--task-queue", worker.queue, *options, **expected)


def waiting(id):
    return eventually(lambda: json.loads(invoke("pending", id, "--json").stdout))


def test_the_same_id_runs_once_and_logs_and_metrics_tell_of_it(worker):
    id, before = unique(), len(worker.emu.requests)
    first = submit(worker, "one", "--id", id)
    assert (first.stdout, first.stderr) == (f"{id}\n", "")
    second = submit(worker, "two", "--id", id, "--wait")
    assert second.stdout == "turn 1: one\n" and "not run again" in second.stderr
    assert len(worker.emu.requests) == before + 1
    assert json.loads(worker.expect(f".*{id}.*\n")[0])["event"] == "warmloop.usage"
    assert all(json.loads(line) for line in worker.err.splitlines())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{worker.port}/metrics") as page:
        assert b"temporal_workflow_completed" in page.read()


def test_an_unknown_agent_fails_with_the_names_that_are_served(worker):
    result = invoke("submit", "other", "hi", "--task-queue", worker.queue, "--wait", code=1)
    assert "Unknown agent 'other'. This worker serves: desk" in result.stderr


def test_calls_are_listed_approved_and_denied(worker):
    yes, no = (submit(worker, f"refund {apps.HOSTILE}").stdout.strip() for _ in range(2))
    (call,) = waiting(yes)
    assert json.loads(call["arguments"]) == {"order": apps.HOSTILE}
    shown = invoke("pending", yes).stdout
    assert f"warmloop approve -- {yes} {apps.ODD_CALL_ID}" in shown and shown.replace("\n", "").isprintable()
    assert "No call wrong waits" in error_of("approve", yes, "wrong")
    invoke("approve", "--", yes, call["call_id"])
    invoke("deny", "--reason", "too dear", "--", no, waiting(no)[0]["call_id"])
    assert invoke("resume", yes, "--wait").stdout == f"result: refunded {apps.SHOWN}\n"
    assert "too dear" in invoke("resume", no, "--wait").stdout


def test_a_cancelled_run_resumes(worker):
    hold = worker.emu.hold()
    id = json.loads(submit(worker, "slow", "--json").stdout)["id"]
    assert hold.reached.wait(PATIENCE)
    assert "is a single run" in error_of("cancel", id, "--turn")
    invoke("cancel", id)
    assert "was cancelled" in submit(worker, "slow", "--id", id, "--wait", code=1).stderr
    assert invoke("resume", id, "--wait").stdout == "turn 1: slow\n"


def test_a_remote_chats_failed_turn_resumes_and_a_turn_can_be_cancelled(worker):
    id = unique()
    worker.emu.fail(Fault.bad_key())
    with Process("chat", "desk", "--task-queue", worker.queue, "--id", id) as chat:
        chat.type("one\nnever sent\n")
        assert chat.wait() == 1
    assert f"warmloop resume {id}" in chat.err
    assert invoke("resume", id).stdout == "turn 1: one\n"
    hold = worker.emu.hold(lambda exchange: exchange.prompt.last_user == "three")
    with Process("chat", "desk", "--id", id) as chat:
        chat.type("two\nthree\n")
        assert hold.reached.wait(PATIENCE)
        invoke("cancel", id, "--turn")
        assert chat.wait() == 130
    assert chat.out == "turn 2: two\n"
    assert any(line.split()[:4] == [id, "desk", "conversation", "running"] for line in listed("--running"))


def listed(*options):
    return invoke("list", *options).stdout.splitlines()[1:]


def test_with_no_worker_each_command_says_so_and_none_waits(temporal):
    name = unique()
    first = invoke("submit", name, "hi")
    id = first.stdout.strip()
    assert first.stderr.count("No worker") == 1
    for arguments in (["pending", id], ["approve", id, "call"], ["deny", id, "call"]):
        assert f"No worker is polling the task queue {name}" in error_of(*arguments)
    assert "No worker" in invoke("resume", id).stderr
    assert "No worker" in invoke("cancel", id).stderr
    invoke("submit", name, "again")
    eventually(lambda: len(listed("--agent", name)) == 2)
    assert len(listed("--agent", name, "--limit", 1)) == 1


def test_a_client_without_warmloop_submits_and_reads(worker):
    plain = [sys.executable, "-c", PLAIN_CLIENT, unique(), worker.queue]
    assert subprocess.check_output(plain, text=True, timeout=PATIENCE) == "turn 1: plain True\n"


def test_temporals_command_line_submits_and_reads(worker):
    line = [asyncio.run(server.find_binary()), "workflow", "execute", "--type", "warmloop.Run", "-o", "json"]
    line += ["--task-queue", worker.queue, "--input", '{"agent": "desk", "prompt": "from the shell"}']
    result = json.loads(subprocess.check_output(line, timeout=PATIENCE))["result"]
    assert result["output"] == "turn 1: from the shell" and result["usage"]["input_tokens"] > 0


def test_the_emulator_and_the_demo_agent_make_a_stack_with_no_key(temporal, tmp_path):
    (tmp_path / "notes.txt").write_text("The walrus sleeps at noon.\n")
    codec = ["--codec", "tests.cli.apps:codec"]
    with Process("emulator", "--port", 0) as emulator:
        emulator.expect("listens on 127.0.0.1")
        emulator.expect("COMPATIBLE_API_KEY.*\n", stdout=True)
        variables = dict(line.removeprefix("export ").split("=") for line in emulator.out.splitlines())
        variables["WARMLOOP_DEMO_FOLDER"] = str(tmp_path)
        with Process("worker", "warmloop.demo:agent", "--log-text", *codec, **variables) as worker:
            worker.expect(r"\] warmloop.worker_started")
            answer = invoke("submit", "demo", "When does the walrus sleep?", "--wait", *codec).stdout
            assert "notes.txt:1: The walrus sleeps at noon." in answer
            for process in (worker, emulator):
                process.child.send_signal(signal.SIGTERM)
                assert process.wait() == 0


@pytest.mark.parametrize("as_json", [True, False])
def test_a_logged_traceback_shows_no_locals_secrets_or_escape_codes(capsys, monkeypatch, as_json):
    monkeypatch.setenv("SOME_KEY", key := unique("key"))
    prompt = unique("prompt")
    logs.for_worker(as_json=as_json)
    for log in (logging.getLogger("a.library"), logger()):
        try:
            raise ValueError(f"{key} {apps.HOSTILE}")
        except ValueError:
            log.exception("it broke")
    shown = capsys.readouterr().err
    assert shown.count("Traceback") == 2 and prompt not in shown and key not in shown
    assert shown.replace("\n", "").isprintable()
