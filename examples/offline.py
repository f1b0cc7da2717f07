"""Lets the examples run without an API key."""

import contextlib
import os

from warmloop import ConfigError
from warmloop.providers import infer_provider
from warmloop.testing import Emulator


@contextlib.contextmanager
def vendor_or_emulator(script):
    with contextlib.ExitStack() as stack:
        try:
            print(f"Using {infer_provider(None)}, whose key is set.")
        except ConfigError:
            print("No API key is set, so the model is a script on the emulator.")
            os.environ.update(stack.enter_context(Emulator(script)).env())
        yield
