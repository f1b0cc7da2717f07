"""A worker process for agents given as `module:name`."""

import asyncio
import pkgutil
import sys

from warmloop import serve

asyncio.run(serve(*map(pkgutil.resolve_name, sys.argv[1:])))
