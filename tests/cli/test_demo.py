import json
import re
import signal

import psutil
import pytest

from tests.cli.apps import HOSTILE, SHOWN
from tests.cli.driving import PATIENCE, Process, eventually, invoke
from warmloop.demo.script import script

ROW = re.compile(r"^ +(\d+) +(\d)" + r" +([\d,]+)" * 5 + r" +\$([\d.]+)$", re.MULTILINE)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_survives_its_kill_with_a_warm_cache_and_calls_no_vendor(own_server, emu, tmp_path):
    (folder := tmp_path / "papers").mkdir()
    (folder / "notes.txt").write_text(f"Nothing here.\nThe walrus sleeps {HOSTILE}.\n", newline="")
    (folder / ".env").write_text("walrus=secret")
    (folder / "anthropic.py").write_text("raise SystemExit('the folder was imported from')")
    # `emu` stands for the vendor whose keys are set.
    with Process("demo", "--question", "Where is the walrus?", cwd=folder, PYTHONSAFEPATH="1") as demo:
        assert demo.wait() == 0, demo.err
    assert not emu.requests
    assert "runs on the emulator" in demo.out and "warmloop dev --stop" in demo.out
    assert f"notes.txt:2: The walrus sleeps {SHOWN}." in demo.out and "secret" not in demo.out
    assert re.search(r"http://127.0.0.1:\d+/namespaces/default/workflows/demo-", demo.out)
    assert demo.out.replace("\n", "").isprintable()

    rows = [[float(cell.replace(",", "")) for cell in row] for row in ROW.findall(demo.out)]
    _, workers, prompts, reads, writes, _, _, costs = zip(*rows, strict=True)
    assert workers == (1, 1, 2, 2)
    assert reads == (0, *prompts[:-1]) and writes[0] == prompts[0] > 1_024
    assert float(re.search(r"It cost \$([\d.]+),", demo.out)[1]) == pytest.approx(sum(costs), abs=0.0003)
    assert [gone(int(pid)) for pid in re.findall(r"pid (\d+)", demo.out)] == [True, True]


def test_live_uses_the_vendor_whose_key_is_set_and_ctrl_c_leaves_nothing(temporal, emulate, tmp_path):
    vendor = emulate(script)
    hold = vendor.hold()
    with Process("demo", tmp_path, "--live") as demo:
        assert hold.reached.wait(PATIENCE)
        demo.child.send_signal(signal.SIGINT)
        assert demo.wait() == 130
    assert "sent to anthropic" in demo.out and "emulator" not in demo.out
    assert gone(int(re.search(r"pid (\d+)", demo.out)[1]))
    id = json.loads(invoke("list", "--agent", "demo", "--json").stdout)[0]["id"]
    eventually(lambda: id not in invoke("list", "--running").stdout)


def test_its_worker_ends_even_if_the_demo_is_killed(temporal, tmp_path):
    with Process("demo", tmp_path) as demo:
        pid = int(demo.expect(r"pid (\d+)\n", stdout=True)[1])
    eventually(lambda: gone(pid))
