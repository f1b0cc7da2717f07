"""Every code block in the README and the docs is run here, or by the test that is named for it."""

import ast
import asyncio
import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from tests.support.runs import serving
from warmloop import server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These tests take their block from the page itself.
RUN_ELSEWHERE = {
    "testing.md": "tests/report/test_pytest_plugin.py",
    "inspecting.md": "tests/report/test_telemetry.py",
}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def test_no_page_has_a_block_that_nothing_runs():
    with_blocks = {page.name for page in PAGES if blocks(page)}
    assert with_blocks == {"README.md", "agents.md", "vendors.md", *RUN_ELSEWHERE}
    for name, test in RUN_ELSEWHERE.items():
        assert len(blocks(ROOT / "docs" / name)) == 1
        assert name in (ROOT / test).read_text()


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs/vendors.md"], ids=lambda page: page.name)
def test_whole_programs(page, emu, temporal, tmp_path):
    for language, code in blocks(page):
        if language == "python":
            subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
        else:
            # The demo has tests of its own, and this is the test suite.
            targets = re.findall(r"^make (\S+)", code, re.M)
            assert (targets, len(code.splitlines())) == (["demo", "test"], 2)
            planned = subprocess.run(
                ["make", "-n", *targets], cwd=ROOT, check=True, capture_output=True, text=True
            )
            assert "warmloop demo" in planned.stdout


async def test_the_agents_page_from_top_to_bottom(emu, client, tmp_path, monkeypatch, capsys):
    emu.script = lambda prompt: '{"shipped": true}' if prompt.schema else "It has shipped."
    monkeypatch.chdir(tmp_path)
    Path("receipt.pdf").write_bytes(b"%PDF-1.7\n")
    names, programs = {"__name__": __name__}, Path(await server.find_binary()).parent
    async with contextlib.AsyncExitStack() as stack:
        for language, code in blocks(ROOT / "docs/agents.md"):
            if "client.submit" in code:
                await stack.enter_async_context(serving(client, names["agent"]))
            if language == "python":
                if running := eval(compile(code, "agents.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
                    await running
            else:
                variables = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
                done = await asyncio.to_thread(
                    subprocess.run, code, shell=True, env=variables, capture_output=True
                )
                assert b"It has shipped." in done.stdout, done.stderr
    assert capsys.readouterr().out.endswith("It has shipped. completed\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
