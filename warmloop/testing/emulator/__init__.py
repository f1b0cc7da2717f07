"""A loopback server that speaks each vendor's protocol and models its prompt cache.

It imports nothing from the rest of warmloop, or it would only agree with the code that it checks.
"""

from warmloop.testing.emulator.control import Emulator
from warmloop.testing.emulator.exchange import Exchange
from warmloop.testing.emulator.faults import Fault, Hold
from warmloop.testing.emulator.prompt import Call, Message, Prompt
from warmloop.testing.emulator.script import Say, Script

__all__ = ["Call", "Emulator", "Exchange", "Fault", "Hold", "Message", "Prompt", "Say", "Script"]
