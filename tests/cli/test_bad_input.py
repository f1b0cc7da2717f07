import subprocess
import sys
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.driving import APP, Process, error_of, invoke
from warmloop import server
from warmloop.cli.common import load_agent, safe, safe_line

HEADER = "from warmloop import *\ndef find(): ...\n"


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(source):
        name = f"app_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(HEADER + source)
        return name

    return write


@pytest.mark.parametrize("verb", [("run", "hello"), ("worker",), ("chat",)])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("agent = Agent(config=AgentConfig(provider='claude'))", "Unknown provider 'claude'"),
        ("agent = Agent()", "No API key was found"),
        ("agent = Agent(tools=[find, find])", "two tools named 'find'"),
        ("agent = PromptCachePolicy(ttl_seconds=-1)", "ttl_seconds"),
        ("agent = 3", "must be an Agent, not int"),
        ("other = 3", "has nothing named 'agent'"),
        ("import not_installed", "No module named 'not_installed'"),
        ("agent = 1 / 0", ".py, line 3)"),
        ("agent = (", "SyntaxError"),
    ],
)
def test_a_bad_agent_is_one_line_and_starts_no_server(module, verb, source, cause):
    assert cause in error_of(verb[0], f"{module(source)}:agent", *verb[1:])
    assert not (server.home() / "server.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "app", "hi"], "such as app:agent"),
        (["run", "absent:agent", "hi"], "No module named 'absent'"),
        (["run", "absent.py:agent", "hi"], "no Python file absent.py"),
        (["run", APP, " "], "prompt is empty"),
        (["run", APP, "hi", "--id", ""], "An id is"),
        (["run", APP, "hi", "--budget-usd", "nan"], "budget is not valid: usd"),
        (["run", APP, "hi", "--budget-steps", "-1"], "budget is not valid: steps"),
        (["run", APP, "hi", "--file", "absent.png"], "no file absent.png"),
        (["run", APP, "hi", "--file", __file__], "models take image/png"),
        (["run", APP, "hi", "--snapshot", "absent.json"], "absent.json"),
        (["submit", APP, "hi"], "The agent name"),
        (["chat", APP, "--task-queue", "q"], "--task-queue is for"),
        (["worker", APP, "--metrics", "web"], "PORT or HOST:PORT"),
        (["worker", APP, "--metrics", "99999"], "Cannot serve metrics"),
        (["list", "--codec", APP], "PayloadCodec or a DataConverter, not Agent"),
        (["list", "--codec", "tests.cli.apps:script"], "Cannot make the codec"),
        (["demo", "absent"], "no folder absent"),
        (["demo", "--live"], "No API key was found"),
    ],
)
def test_a_bad_argument_is_one_line(arguments, cause):
    assert cause in error_of(*arguments)


@pytest.mark.parametrize("value", ["nan", "inf", "-1"])
def test_a_workers_numbers_are_checked(value):
    assert "it must be from" in invoke("worker", APP, "--shutdown-grace", value, code=2).stderr


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\xfd", b"[]", b'{"v": 99}', b"[" * 100_000], ids=len)
def test_a_bad_snapshot_is_named(tmp_path, content):
    (tmp_path / "saved.json").write_bytes(content)
    assert "saved.json is not a file from" in error_of("chat", "desk", "--snapshot", tmp_path / "saved.json")


def test_standard_input_must_be_text():
    assert "not UTF-8" in error_of("run", APP, "-", input=b"caf\xe9")


def test_an_agent_loads_from_a_file_beside_its_own_modules(module, tmp_path, monkeypatch):
    sibling = module("name = 'filed'")
    name = module(f"from {sibling} import name\nagent = Agent(name)")
    monkeypatch.chdir(tmp_path.parent)
    assert load_agent(f"{tmp_path.name}/{name}.py:agent").name == "filed"


def test_a_file_is_not_mistaken_for_a_module_of_its_name(tmp_path):
    (tmp_path / "json.py").write_text("")
    assert "name of another module" in error_of("run", f"{tmp_path}/json.py:agent", "hi")


@pytest.mark.parametrize("arguments", [["pending"], ["cancel"], ["resume"], ["snapshot", "never-written"]])
def test_an_unknown_run_is_one_line(temporal, arguments):
    assert error_of(arguments[0], "nothing", *arguments[1:]) == "error: There is no run nothing"


def test_a_server_that_is_down_is_one_line():
    address = f"127.0.0.1:{server.free_port()}"
    with Process("submit", "desk", "hi", TEMPORAL_ADDRESS=address) as process:
        assert process.wait() == 1
    assert process.err == f"error: Cannot reach Temporal at {address}: the connection was refused\n"


def test_help_imports_nothing_heavy():
    code = "import sys, warmloop.cli as c; c.app(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "warmloop.cli.running" in loaded
    assert not {"temporalio", "pydantic", "structlog", "aiohttp", "asyncio"} & set(loaded.split())


@settings(derandomize=True, database=None)
@given(st.text(st.characters(max_codepoint=0xA0) | st.characters(categories=["Cs", "Zl", "Zp", "Lo"])))
def test_safe_text_holds_no_control(text):
    shown = safe(text)
    assert not any(ord(c) < 32 or 127 <= ord(c) < 160 for c in shown.replace("\n", "").replace("\t", ""))
    assert safe(shown.encode().decode()) == shown
    assert len(safe_line(text).splitlines()) <= 1
