"""A short cache check on each vendor whose key is set.

A vendor gets at most four runs of one call, with about 8,000 tokens in and at most 500 out, and a failed
call is retried for 20 seconds. `WARMLOOP_LIVE_<VENDOR>_MODEL` picks the model. On Azure it names the
deployment, and `WARMLOOP_LIVE_AZURE_FAMILY` the model behind it if that has another name.
"""

import asyncio
import os

import pytest

from tests.support.runs import make_agent, unique
from warmloop import Limits, PromptCachePolicy
from warmloop.records.usage import dollars

KEYS = {
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "openai": ("OPENAI_API_KEY",),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "openrouter": ("OPENROUTER_API_KEY",),
    "azure": ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
}
# Well over the largest minimum, Gemini's 4,096 tokens.
RULES = "".join(f"Rule {n}: answer in one word, and never explain the answer.\n" for n in range(520))
LATER_RUNS = 3


def live(vendor):
    model, missing = os.environ.get(f"WARMLOOP_LIVE_{vendor.upper()}_MODEL"), ""
    if not any(os.environ.get(name, "").strip() for name in KEYS[vendor]):
        missing = " or ".join(KEYS[vendor])
    elif vendor == "azure" and not model:
        missing = "WARMLOOP_LIVE_AZURE_MODEL"
    skip = pytest.mark.skipif(bool(missing), reason=f"{vendor}: set {missing}")
    return pytest.param(vendor, model, id=vendor, marks=[pytest.mark.live, skip])


async def check_cache(vendor, model, *, cached=True, pause=2):
    """Fails unless a first run is cold and a later one reads most of its prompt."""
    # Gemini's implicit cache promises nothing, so it gets an explicit one, for two minutes.
    policy = PromptCachePolicy(ttl_seconds=120 if vendor == "gemini" else None, keep_alive=False)
    agent = make_agent(
        vendor=vendor,
        model=model,
        model_family=os.environ.get("WARMLOOP_LIVE_AZURE_FAMILY", model) if vendor == "azure" else None,
        system_prompt=f"{unique('Rules')}:\n{RULES}",
        prompt_cache=policy if cached else None,
        max_steps=1,
        max_output_tokens=500,
        limits=Limits(retry_for=20, model_timeout=60),
    )
    # A request may be routed to a machine that has not seen the prompt.
    for number in range(1 + LATER_RUNS):
        usage = (await agent.run(f"What is {number} plus one?")).usage
        read = f"read {usage.cache_read_input_tokens} of {usage.input_tokens}"
        print(f"{vendor}, run {number + 1}: {read}, {dollars(usage.cost_usd)}")
        if number == 0:
            # The call that uploads Gemini's cache reads it too.
            assert usage.hit_rate < 0.1 or vendor == "gemini"
        elif usage.hit_rate >= 0.7:
            return
        await asyncio.sleep(pause)
    raise AssertionError(f"{LATER_RUNS} later runs did not read the prompt from {vendor}'s cache")


@pytest.mark.parametrize(("vendor", "model"), [live(vendor) for vendor in KEYS])
async def test_a_later_run_reads_the_prompt_from_the_vendors_cache(temporal, vendor, model):
    await check_cache(vendor, model)


async def test_the_check_passes_on_a_cache_and_gives_up_after_four_calls_without_one(temporal, emu):
    await check_cache("anthropic", None, pause=0)
    assert len(emu.requests) == 2
    with pytest.raises(AssertionError, match="did not read the prompt"):
        await check_cache("anthropic", None, cached=False, pause=0)
    assert len(emu.requests) == 2 + 4
