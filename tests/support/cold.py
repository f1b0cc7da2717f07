"""One agent for each vendor, made when a worker process asks for it."""

import os

from tests.support.runs import MODELS, make_agent
from warmloop import Limits, PromptCachePolicy


def __getattr__(vendor):
    if vendor not in MODELS:
        raise AttributeError(vendor)
    # Gemini's hour lasts twelve seconds.
    stored = {"prompt_cache": PromptCachePolicy(ttl_seconds=3_600), "limits": Limits(clock_speed=300)}
    return make_agent(
        vendor=vendor, name=f"{os.environ['AGENT']}-{vendor}", **stored if vendor == "gemini" else {}
    )
