"""What a call costs, and what the engine may assume about a model."""

import random

import genai_prices
import pytest

from tests.providers.canned import KEY
from warmloop.providers import OpenAICompatibleProvider
from warmloop.providers.models import lookup
from warmloop.records.model import Settings
from warmloop.records.usage import Prices, Usage


def usage(plain=0, read=0, short=0, long=0, output=0, **more):
    return Usage(
        input_tokens=plain + read + short + long,
        cache_read_input_tokens=read,
        cache_creation_input_tokens=short + long,
        cache_creation_long_input_tokens=long,
        output_tokens=output,
        **more,
    )


def bill(provider, model, used, **settings):
    return provider.bill(Settings(provider=provider.name, model=model, **settings), used)


async def test_a_written_token_is_priced_once_at_its_own_tier(canned):
    claude, gpt = canned.provider("anthropic"), canned.provider("openai")
    billed = bill(claude, "claude-sonnet-4-6", usage(plain=3, short=12_304)).usage
    assert (billed.cost_usd, billed.saved_usd) == (0.046149, -0.009228)
    assert bill(claude, "claude-sonnet-5-6", usage(short=1_000, long=1_000)).usage.cost_usd == 0.0065
    assert bill(gpt, "gpt-6.2-sol", usage(short=1_000, long=1_000)).usage.cost_usd == 0.0075
    long_prompt = bill(gpt, "gpt-6.2-sol", usage(long=300_000))
    assert (long_prompt.usage.cost_usd, long_prompt.input_price) == (3.0, 4.0)


@pytest.mark.parametrize(
    ("name", "seller", "model"),
    [
        ("anthropic", "anthropic", "claude-haiku-5-5"),
        ("anthropic", "anthropic", "claude-fable-5-2"),
        ("openai", "openai", "gpt-6.2-sol"),
        ("openai", "openai", "gpt-5.4"),
        ("gemini", "google", "gemini-3.1-pro-preview"),
    ],
)
async def test_costs_equal_the_price_librarys_own(canned, name, seller, model):
    provider, numbers = canned.provider(name), random.Random(1)
    for _ in range(30):
        plain, read, short, long, output = (
            numbers.randrange(numbers.choice([999, 200_000])) for _ in range(5)
        )
        short, long = short * (name != "gemini"), long * (name == "anthropic")
        used = usage(plain, read, short, long, output)
        whole = {"input_tokens": used.input_tokens, "output_tokens": output}
        parts = {"cache_read_tokens": read, "cache_write_tokens": short + long, "cache_write_1h_tokens": long}
        cost, uncached = (
            float(
                genai_prices.calc_price(genai_prices.Usage(**counts), model, provider_id=seller).total_price
            )
            for counts in (whole | parts, whole)
        )
        billed = bill(provider, model, used).usage
        assert (billed.cost_usd, billed.saved_usd) == pytest.approx((cost, uncached - cost), abs=1e-9)


async def test_an_unknown_price_stays_unknown(canned):
    for name, model in (
        ("anthropic", "claude-next"),
        ("azure", "support"),
        ("openai-compatible", "deepseek-flash"),
    ):
        provider = canned.provider(name)
        billed = bill(provider, model, usage(plain=10))
        assert (billed.usage.cost_usd, billed.usage.saved_usd, billed.input_price) == (None, None, None)
        assert provider.traits(Settings(provider=name, model=model)).input_price is None


async def test_a_family_or_a_known_host_gives_a_price(canned):
    for name in ("azure", "openai-compatible"):
        assert (
            bill(canned.provider(name), "support", usage(plain=10), model_family="gpt-6.2-sol").input_price
            == 2
        )
    hosted = OpenAICompatibleProvider(api_key=KEY, base_url="https://api.deepseek.com")
    assert bill(hosted, "deepseek-flash", usage(plain=10)).usage.cost_usd > 0


async def test_private_prices_come_first_and_then_the_vendors_figure(canned):
    router, model, used = (
        canned.provider("openrouter"),
        "anthropic/claude-sonnet-5.5",
        usage(read=10**6, long=10**6, cost_usd=9),
    )
    assert bill(router, model, used).usage.cost_usd == bill(router, "new/model", used).usage.cost_usd == 9
    assert bill(router, model, used, prices=Prices(input=1, output=1)).usage.cost_usd == 2.05
    free_reads = Prices(input=1, output=1, cache_read=0, cache_write_long=3)
    assert bill(router, model, used, prices=free_reads).usage.cost_usd == 3
    traits = router.traits(Settings(provider="openrouter", model=model, prices=free_reads))
    assert (traits.read, [tier.write for tier in traits.tiers]) == (0, [1.25, 3])
    assert bill(router, model, used, prices=Prices(input=0, output=0)).usage.cost_usd == 0


async def test_odd_counts_never_raise_or_cost_less_than_nothing(canned):
    provider, numbers = canned.provider("anthropic"), random.Random(2)
    for _ in range(200):
        counts = {
            name: numbers.randint(-9, 10**6) * numbers.choice([-1, 0, 1])
            for name in Usage.model_fields
            if "tokens" in name
        }
        assert bill(provider, "claude-sonnet-5-6", Usage(**counts)).usage.cost_usd >= 0


@pytest.mark.parametrize(
    "spelling",
    [
        "claude-haiku-4-5-20251001",
        "claude-haiku-4-5@20251001",
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "anthropic/claude-haiku-4.5:beta",
    ],
)
def test_each_platforms_spelling_finds_the_model(spelling):
    assert lookup(spelling) is lookup("claude-haiku-4-5")


async def test_a_model_that_is_not_in_the_table_is_bounded_and_promises_nothing(canned):
    unknown = ["claude-sonnet-5-9", "gpt-9", "gemini-helium", "someone/else", "support"]
    for name, model in zip(["anthropic", "openai", "gemini", "openrouter", "azure"], unknown, strict=True):
        traits = canned.provider(name).traits(Settings(provider=name, model=model))
        assert 0 < traits.default_output_tokens <= 16_000
        assert not (traits.transient_tail or traits.stores_prefix)


def test_a_tail_is_never_transient_where_the_next_request_needs_it():
    models = [
        "claude-sonnet-5-5",
        "claude-fable-5-1",
        "claude-haiku-5-5",
        "gpt-5.6-sol",
        "gpt-6.2-sol",
        "gemini-4-neon",
    ]
    assert [model for model in [*models, "deepseek-flash"] if lookup(model).transient_tail] == []
