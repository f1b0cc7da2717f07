"""The vendors. A vendor's SDK is imported only when its provider is asked for."""

import os
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from warmloop.errors import ConfigError
from warmloop.providers.base import LLMProvider
from warmloop.providers.models import lookup

if TYPE_CHECKING:
    from warmloop.providers.anthropic import AnthropicProvider as AnthropicProvider
    from warmloop.providers.gemini import GeminiProvider as GeminiProvider
    from warmloop.providers.openai import AzureProvider as AzureProvider
    from warmloop.providers.openai import OpenAICompatibleProvider as OpenAICompatibleProvider
    from warmloop.providers.openai import OpenAIProvider as OpenAIProvider
    from warmloop.providers.openai import OpenRouterProvider as OpenRouterProvider

# Module, class, and the variables that select a provider when no model is named. The first match wins.
_PROVIDERS = {
    "anthropic": ("anthropic", "AnthropicProvider", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
    "openai": ("openai", "OpenAIProvider", ("OPENAI_API_KEY",)),
    "gemini": ("gemini", "GeminiProvider", ("GOOGLE_API_KEY", "GEMINI_API_KEY")),
    "openrouter": ("openai", "OpenRouterProvider", ("OPENROUTER_API_KEY",)),
    "azure": ("openai", "AzureProvider", ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN")),
    "openai-compatible": ("openai", "OpenAICompatibleProvider", ("OPENAI_COMPATIBLE_BASE_URL",)),
}
PROVIDERS = tuple(_PROVIDERS)
_CHOICES = ", ".join(PROVIDERS)


def infer_provider(model: str | None) -> str:
    """The provider that a model implies or, with no model, the first whose key is in the environment."""
    if model:
        if model.startswith(("anthropic/", "openai/", "google/")):
            return "openrouter"
        if vendor := lookup(model).vendor:
            return vendor
        raise ConfigError(f"The model {model!r} implies no provider. Set provider to one of: {_CHOICES}")
    for name, (_, _, variables) in _PROVIDERS.items():
        if any(os.environ.get(variable, "").strip() for variable in variables):
            return name
    wanted = ", ".join(variable for _, _, variables in _PROVIDERS.values() for variable in variables)
    raise ConfigError(f"No API key was found. Set one of: {wanted}")


def make_provider(
    name: str, *, base_url: str | None = None, headers: Mapping[str, str] | None = None
) -> LLMProvider:
    """A built-in provider, with its key from the environment."""
    if name not in _PROVIDERS:
        raise ConfigError(f"Unknown provider {name!r}. Choose one of: {_CHOICES}")
    provider: LLMProvider = __getattr__(_PROVIDERS[name][1])(base_url=base_url, headers=headers)
    return provider


def __getattr__(name: str) -> Any:
    for module, class_name, _ in _PROVIDERS.values():
        if name == class_name:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
