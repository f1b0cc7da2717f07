import asyncio
import json
import shlex
import signal

import pytest

from tests.cli.apps import HOSTILE, SHOWN
from tests.cli.driving import APP, PATIENCE, Process, error_of, invoke
from tests.support.runs import unique
from warmloop import Client
from warmloop.testing import Fault


def suggested(text, verb):
    """The arguments of the command line that the output suggests."""
    line = next(line for line in text.splitlines() if f"warmloop {verb} " in line)
    return shlex.split(line[line.index(f"warmloop {verb} ") :])[1:]


def status_of(id):
    async def ask():
        return (await (await Client.connect()).status(id)).status

    return asyncio.run(ask())


def test_stdout_holds_the_answer_alone_and_escape_codes_stay_text(desk):
    with Process("run", APP, "-") as process:
        process.type(f"shout {HOSTILE}")
        assert process.wait() == 0
    assert process.out == f"result: ValueError: {SHOWN}\n"
    assert f"shout failed: ValueError: {SHOWN}" in process.err
    assert "a tool's own print" in process.err and "step 2: " in process.err
    assert process.err.replace("\n", "").isprintable()


def test_json_is_exact_and_options_reach_the_vendor(desk, tmp_path):
    (picture := tmp_path / "chart.png").write_bytes(b"\x89PNG")
    shown = invoke("run", APP, HOSTILE, "--json", "--file", picture, "--key-salt", "tenant").stdout
    assert json.loads(shown)["output"] == f"turn 1: {HOSTILE}" and shown.strip().isprintable()
    (prompt,) = (exchange.prompt for exchange in desk.requests)
    assert prompt.messages[0].media == ["image/png"] and not prompt.system.startswith("Serve")


def test_a_retry_shows_no_text_twice(desk):
    desk.fail(Fault.cut_stream())
    result = invoke("run", APP, "a long enough answer")
    assert len(desk.requests) == 2 and "calling the model again" in result.stderr
    assert result.output.count("turn 1") == 1


def test_a_stop_without_an_answer_fails_with_its_reason(desk):
    result = invoke("run", APP, "shout x", "--budget-steps", 1, code=1)
    assert not result.stdout and "without an answer (budget): the budget in steps" in result.stderr


def test_a_failure_says_how_to_resume_and_that_works(desk):
    desk.fail(Fault.bad_key())
    id = f"-{unique()} 'odd'"
    failed = invoke("run", APP, "hello", f"--id={id}", code=1)
    assert "Traceback" not in failed.stderr
    assert "belongs to the program that started it" in error_of("resume", "--", id)
    assert status_of(id) == "failed"
    assert invoke(*suggested(failed.stderr, "resume")).stdout == "turn 1: hello\n"
    again = invoke("run", APP, "something else", f"--id={id}")
    assert again.stdout == "turn 1: hello\n" and "not run again" in again.stderr
    assert len(desk.requests) == 2


def test_ctrl_c_cancels_the_run(desk):
    hold, id = desk.hold(), unique()
    with Process("run", APP, "hello", "--id", id) as process:
        assert hold.reached.wait(PATIENCE)
        process.child.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert suggested(process.err, "resume") == ["resume", id, APP]
    assert status_of(id) == "cancelled"


def test_a_sub_agents_approval_is_shown_with_a_command_that_works(desk):
    with Process("run", "tests.cli.apps:parent", "delegate refund 17") as process:
        process.expect(r'refund \{"order": ?"17"\}\n.*\n')
        invoke(*suggested(process.err, "approve"))
        assert process.wait() == 0
    assert process.out == "result: result: refunded 17\n"


@pytest.mark.parametrize("form", ["codec", "Reversing", "make_codec"])
def test_a_codec_is_an_instance_a_class_or_a_factory(desk, monkeypatch, tmp_path, form):
    id = unique()
    assert invoke("run", APP, "hi", "--id", id, "--codec", f"tests.cli.apps:{form}").stdout == "turn 1: hi\n"
    assert "codec" in error_of("snapshot", id, tmp_path / "saved.json")
    monkeypatch.setenv("WARMLOOP_CODEC", f"tests.cli.apps:{form}")
    invoke("snapshot", id, tmp_path / "saved.json")


def test_a_snapshot_is_private_never_overwrites_and_goes_on_warm(desk, tmp_path):
    id, file = unique(), tmp_path / "saved.json"
    invoke("run", APP, "één", "--id", id)
    invoke("snapshot", id, file)
    saved = file.read_text(encoding="utf-8")
    assert file.stat().st_mode & 0o777 == 0o600
    assert "exists already" in error_of("snapshot", id, file)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_text(saved, encoding=encoding)
        assert invoke("run", APP, "two", "--snapshot", file).stdout == "turn 2: two\n"
        assert desk.requests[-1].read >= desk.requests[0].input_tokens
