import asyncio
import os

from tests.support.app import build
from warmloop import serve

agents = [build(vendor, vendor=vendor) for vendor in os.environ["VENDORS"].split()]
asyncio.run(serve(*agents))
