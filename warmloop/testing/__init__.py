"""Test an agent and its caching without a vendor."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warmloop.report.assertion import assert_cached
    from warmloop.testing.emulator import Call, Emulator, Exchange, Fault, Prompt, Say

__all__ = ["Call", "Emulator", "Exchange", "Fault", "Prompt", "Say", "assert_cached"]

if not TYPE_CHECKING:
    # Every pytest session loads the plugin in this package, so nothing is imported until it is used.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "warmloop.report.assertion" if name == "assert_cached" else f"{__name__}.emulator"
        return getattr(import_module(module), name)
