"""Usage: python -m tests.conformance RECORDINGS

Checks the providers and the emulator against real vendor traffic. RECORDINGS is a file of JSON lines,
plain or gzipped: {source, vendor, exchanges: [{method, path, request, status, content_type, body}]}.
"""

import asyncio
import gzip
import json
import sys
from pathlib import Path

from tests.conformance import replies, sequences


def load(path):
    content = Path(path).read_bytes()
    lines = (gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content).splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def main(arguments):
    if len(arguments) != 1:
        sys.exit(__doc__)
    try:
        recordings = load(arguments[0])
    except (OSError, EOFError, ValueError) as error:
        sys.exit(f"Cannot read the recordings: {error}")
    tally = asyncio.run(replies.check(recordings))
    print(f"Replies, read by the providers\n{tally}\n")
    report = sequences.replay(recordings)
    print(f"Cache sequences, replayed into the emulator\n{report}")
    return 0 if tally.passed and not report.mismatches else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
