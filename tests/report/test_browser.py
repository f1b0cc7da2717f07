"""The real Temporal UI and the HTML report, in headless Chromium."""

import asyncio
import dataclasses
import os
import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.report.scenes import HOSTILE, command, pinged_run, read, refund
from tests.support.processes import until
from tests.support.runs import SYSTEM, fetch, make_agent, model_calls
from warmloop.report.page import render
from warmloop.testing import Call, Say

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]

pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="Chromium is not on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture
async def page():
    assert CHROMIUM, "CI needs Chromium on PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = await browser.new_page(viewport={"width": 1400, "height": 1400})
        await page.route(re.compile(r"^(?!file:|http://127\.0\.0\.1:)"), lambda route: route.abort())
        dialogs = []
        page.on("dialog", lambda dialog: dialogs.append(dialog.message) or dialog.dismiss())
        yield page
        await browser.close()
    assert dialogs == []


async def test_the_ui_shows_summary_hint_and_live_details_as_text(emu, client, temporal, page):
    note = f"{HOSTILE} {'W' * 200}"
    emu.script = [Say(calls=[Call("fetch", {"n": 1})]), Say(calls=[Call("refund", {"note": note})]), "done"]
    agent = make_agent(fetch, refund)
    running = asyncio.create_task(agent.run("Go", id=agent.name))
    await until(lambda: emu.requests)
    [waiting] = await until(lambda: client.pending(agent.name))
    try:
        run = await client.find(agent.name)
        await page.goto(f"{temporal.ui_url}/namespaces/default/workflows/{agent.name}/{run.run_id}/history")
        key = (await model_calls(client, agent.name))[1][0].cache.prefix_key
        await expect(page.get_by_text("tool fetch").first).to_be_visible()
        await page.get_by_text(
            f"step 2 · key {key[:8]} · tools system message:0 message:2 · 5m"
        ).first.click()
        hint = page.locator(".cm-content", has_text="prefix_key").first
        await expect(hint).to_contain_text(re.compile(rf'"prefix_key": "{key}".*"message:2"', re.DOTALL))
        outcome = page.locator(".cm-content", has_text="cache_read_input_tokens").first
        await expect(outcome).to_contain_text(f'"cache_read_input_tokens": {emu.requests[1].read}')

        await page.get_by_text("User Metadata").click()
        details = page.frame_locator("iframe[src*=render]").last.locator("body")
        usage = (await read(client, agent.name)).usage
        await expect(details.locator("table")).to_contain_text(
            re.compile(rf"Hit rate\s*{usage.hit_rate:.0%}.*Cost\s*\${usage.cost_usd:.4f}", re.DOTALL)
        )
        await expect(details).to_contain_text(waiting.call_id)
        await expect(details.locator("code").last).to_contain_text("[a](http://127.0.0.1:9/) **b**")
        assert await details.locator("img, script, a, code *").count() == 0
        assert await details.evaluate("body => body.scrollWidth <= body.clientWidth"), "text is clipped"
    finally:
        await client.approve(agent.name, waiting.call_id)
        await running


async def test_the_report_page_stands_alone_and_keeps_text_as_text(emu, client, page, tmp_path):
    prompts = iter([SYSTEM, f"<b>\x1b<img src=x>{SYSTEM}"])
    agent = make_agent(system_prompt=lambda: next(prompts))
    async with agent.conversation(id="<img src=x onerror=alert(1)>") as chat:
        await chat.send("One")
        await chat.adopt()
        await chat.send("Two")
    file, asked = tmp_path / "run.html", []
    assert (await command("inspect", chat.id, "--html", file)).exit_code == 0
    page.on("request", lambda request: asked.append(request.url))
    await page.goto(file.as_uri())
    await expect(page.locator("h1")).to_have_text(chat.id)
    await expect(page.locator("#calls tr").last).to_contain_text("became '<b>\\x1b<img src=x>Rule 0")
    assert await page.locator("img, script").count() == 0
    assert await page.locator("svg rect.written").count() == await page.locator("svg .miss").count() == 2
    assert asked == [file.as_uri()]


async def test_the_page_of_a_long_run_is_small_and_loses_no_miss_ping_or_pause(emu, client, page):
    found = await read(client, (await pinged_run(emu, client)).id)
    first, ping, *_, hit = found.rows
    found.rows = [hit] * 2_000
    found.rows[777], found.rows[1_500] = first, dataclasses.replace(ping, gap=3_900)
    html = render(found)
    assert len(html) < 100_000
    await page.set_content(html)
    for mark in (".miss", ".ping", ".pause", "text:text-is('1h 5m')"):
        assert await page.locator(f"svg {mark}").count() == 1
    await expect(page.locator("#calls tr", has_text="first write")).to_contain_text("777")
