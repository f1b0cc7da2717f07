"""An agent's settings."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveInt, ValidationError

from warmloop.errors import ConfigError
from warmloop.records.base import explain
from warmloop.records.hint import PromptCachePolicy
from warmloop.records.plan import Budget, Limits
from warmloop.records.usage import Prices


class AgentConfig(BaseModel):
    """A run pins all of this when it starts, except `base_url` and `headers`, which stay on the worker."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    provider: str | None = None
    """By default the one that the model implies, or else the one whose API key is set."""
    model: str | None = None
    system_prompt: str | Callable[[], Any] = ""
    """Text, or a function (sync or async) that is called once for each run or conversation."""
    max_steps: PositiveInt = 100
    """Model calls in one turn."""
    prompt_cache: PromptCachePolicy | None = PromptCachePolicy()

    max_output_tokens: PositiveInt | None = None
    reasoning_effort: str | None = None
    extra_body: Mapping[str, JsonValue] | None = None
    """Fields to add to each request. They are recorded in history, so keep secrets out."""
    model_family: str | None = None
    """The model behind a deployment name or alias."""
    chain_responses: bool = False
    """On OpenAI, send only what is new within a turn, by `previous_response_id`."""
    key_shards: PositiveInt = 1
    """On OpenAI, spread a busy prefix over this many stable cache keys."""
    prices: Prices | None = None

    budget: Budget = Budget()
    compaction: bool = True
    compact_at_tokens: PositiveInt | None = None
    """By default 80% of the model's context window."""
    limits: Limits = Limits()

    base_url: str | None = Field(default=None, repr=False)
    headers: Mapping[str, str] | None = Field(default=None, repr=False)

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError(f"AgentConfig: {explain(error)}") from None
