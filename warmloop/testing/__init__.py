"""Test an agent and its caching without a vendor."""

from warmloop.testing.emulator import Call, Emulator, Exchange, Fault, Prompt, Say

__all__ = ["Call", "Emulator", "Exchange", "Fault", "Prompt", "Say"]
