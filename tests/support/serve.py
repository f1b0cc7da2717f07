"""A worker process for agents given as `module:name`."""

import asyncio
import os
import pkgutil
import sys

from warmloop import serve

eager = bool(os.environ.get("EAGER", "yes"))
asyncio.run(serve(*map(pkgutil.resolve_name, sys.argv[1:]), disable_eager_activity_execution=not eager))
