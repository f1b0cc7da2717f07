"""Replay recorded cache sequences into the emulator, and compare hit, miss or error with the vendor's.

Usage: python -m tests.conformance.sequences RECORDINGS.jsonl.gz
"""

import gzip
import json
import re
import sys
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.client import HTTPConnection
from itertools import count

from warmloop.testing import Emulator

WARM = "began on a warm cache"
SLACK = (1.0, 1.25, 0.8)
"""A recording gives the size of a whole prompt, not of its blocks, and the vendor adds hidden text for tools.

So a sequence with markers inside its prompt may agree at any of these multiples of the estimated sizes.
The models' minimums are a factor of two apart, so a wrong one is still caught.
"""
LONGEST_WAIT = 60
"""Recordings hold no times. A recorder may have slept through a lifetime of up to this many seconds."""


@dataclass
class Report:
    counts: dict = field(default_factory=lambda: defaultdict(Counter))
    """For each vendor: the sequences found, and those that agreed and disagreed."""
    outcomes: dict = field(default_factory=lambda: defaultdict(Counter))
    """For each vendor: what it answered in the exchanges that were compared."""
    left_out: dict = field(default_factory=lambda: defaultdict(Counter))
    """For each vendor: how many sequences or exchanges were left out for each reason."""
    mismatches: list = field(default_factory=list)

    def __str__(self):
        lines = []
        for vendor, counts in sorted(self.counts.items()):
            lines.append(f"{vendor} cache sequences: {_listed(counts)}")
            lines.append(f"  exchanges compared: {_listed(self.outcomes[vendor])}")
            lines += [f"  left out, {reason}: {n}" for reason, n in self.left_out[vendor].items()]
        return "\n".join([*lines, *(f"MISMATCH {line}" for line in self.mismatches)])


def _listed(counts):
    return ", ".join(f"{name}: {number}" for name, number in counts.items())


def _usage(exchange):
    """The counts of a reply or of a stream, where the latest value of each wins."""
    body = (exchange["body"] or "").strip()
    if body.startswith(("{", "[")):
        events = json.loads(body if body.startswith("[") else f"[{body}]")
    else:
        events = [json.loads(data) for data in re.findall(r"^data: ?(\{.*\})\s*$", body, re.MULTILINE)]
    usage = {}
    for event in events:
        counts = event.get("message", event).get("usage") or event.get("usageMetadata") or {}
        usage |= {name: value for name, value in counts.items() if value is not None}
    return usage


def _figure(exchange, *names):
    usage = _usage(exchange) if exchange["status"] == 200 else {}
    return sum(usage.get(name, 0) for name in names)


def _resource(exchange):
    return exchange["path"].partition("?")[0].rpartition("/")[2]


def _read(exchange):
    return _figure(exchange, "cache_read_input_tokens", "cachedContentTokenCount")


def _size(exchange):
    """The prompt's size by the vendor's own count, or 0 if it gave none."""
    if too_small := re.search(r"total_token_count=(\d+)|content is of (\d+) tokens", exchange["body"] or ""):
        return int(too_small[1] or too_small[2])
    if "cachedContents" in exchange["path"]:
        return _figure(exchange, "totalTokenCount")
    anthropic = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    return _figure(exchange, "promptTokenCount", *anthropic)


def outcome(exchange):
    if exchange["status"] >= 400:
        return f"error {exchange['status']}"
    if "cachedContents" in exchange["path"]:
        return "done"
    return "hit" if _read(exchange) else "miss"


def _uses_cache(vendor, exchange):
    request = exchange["request"] or ""
    if vendor == "anthropic":
        return "/messages" in exchange["path"] and bool(re.search(r'(?<!\\)"cache_control":\s*\{', request))
    named = re.search(r'(?<!\\)"cached_?[cC]ontent":\s*"', request)
    return vendor == "gemini" and bool(named or "cachedContents" in exchange["path"])


def _why_not_compared(vendor, exchange):
    if not _uses_cache(vendor, exchange):
        return "exchanges that ask for no explicit cache"
    if vendor == "anthropic" and _resource(exchange) != "messages":
        return "exchanges with another endpoint"
    about_cache = "cache" in (exchange["body"] or "").lower()
    about_cache |= bool(re.search(r'"max_tokens":\s*0\b', exchange["request"] or ""))
    if exchange["status"] >= 400 and (exchange["status"] not in (400, 403, 404) or not about_cache):
        return "errors that are not about the cache"
    return None


def _made(exchange):
    """The metadata of the Gemini cache that this exchange created."""
    creates = exchange["method"] == "POST" and "cachedContents" in exchange["path"]
    return json.loads(exchange["body"]) if creates and exchange["status"] == 200 else None


def _named(exchange):
    found = re.search(r"cachedContents/[\w-]+", f"{exchange['path']} {exchange['request']}")
    return found[0] if found else None


def _moment(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def _why_left_out(vendor, exchanges):
    """Judged from the recording alone, before the emulator has had its say."""
    stored, lifetimes = 0, {}
    for exchange in exchanges:
        name = _named(exchange) if vendor == "gemini" else None
        if vendor == "anthropic" and _read(exchange) > stored:
            return WARM
        if name and name not in lifetimes and exchange["status"] == 200:
            return WARM
        if name and exchange["status"] == 403 and 0 < lifetimes.get(name, 0) <= LONGEST_WAIT:
            return "waited for a time that the recording does not hold"
        stored = max(stored, _figure(exchange, "cache_read_input_tokens", "cache_creation_input_tokens"))
        if made := _made(exchange):
            lifetimes[made["name"]] = _moment(made["expireTime"]) - _moment(made["createTime"])
        elif name and exchange["status"] == 200 and exchange["method"] == "DELETE":
            lifetimes[name] = 0
        elif name and exchange["status"] == 200 and exchange["method"] == "PATCH":
            changed = json.loads(exchange["body"])
            lifetimes[name] = _moment(changed["expireTime"]) - _moment(changed["updateTime"])
    return None


class Player:
    def __init__(self, emu, connection):
        self.emu, self.connection, self.keys = emu, connection, count()
        self.page_token = ""

    def send(self, vendor, exchange, key):
        headers = {"x-api-key": f"key-{key}", "anthropic-version": "2023-06-01"}
        body = (exchange["request"] or "").encode()
        self.connection.request(exchange["method"], f"/{vendor}{exchange['path']}", body, headers)
        response = self.connection.getresponse()
        return exchange | {"status": response.status, "body": response.read().decode()}

    def follow_tokenizer(self, vendor, exchange, slack):
        """Scale the emulator's count to the vendor's, by a trial under a key of its own."""
        self.emu.token_scale = 1.0
        if vendor == "anthropic" or _resource(exchange) == "cachedContents":
            real, own = _size(exchange), _size(self.send(vendor, exchange, next(self.keys)))
            self.emu.token_scale = slack * real / own if real and own else 1.0

    def in_own_terms(self, exchange, names):
        """With the emulator's cache names and page token, and an expiry as far off as the vendor saw it."""
        path, request = exchange["path"], exchange["request"] or ""
        if (name := _named(exchange)) in names:
            path, request = path.replace(name, names[name]), request.replace(name, names[name])
        path = re.sub(r"(?<=pageToken=)[^&]*", self.page_token, path)
        if '"expireTime"' in request and exchange["status"] == 200:
            body = json.loads(request)
            left = _moment(body["expireTime"]) - _moment(json.loads(exchange["body"])["updateTime"])
            expiry = datetime.fromtimestamp(self.emu.now() + left, UTC).isoformat()
            request = json.dumps(body | {"expireTime": expiry})
        return exchange | {"path": path, "request": request}

    def differences(self, vendor, exchanges, slack):
        key, names, found = next(self.keys), {}, []
        for number, recorded in exchanges.items():
            self.follow_tokenizer(vendor, recorded, slack)
            own = self.send(vendor, self.in_own_terms(recorded, names), key)
            if own["method"] == "GET":
                self.page_token = json.loads(own["body"]).get("nextPageToken", "")
            if (theirs := _made(recorded)) and (ours := _made(own)):
                names[theirs["name"]] = ours["name"]
            if outcome(own) != outcome(recorded):
                why = f" {own['body'][:200]}" if own["status"] >= 400 else ""
                found.append(f"exchange {number}: vendor {outcome(recorded)}, emulator {outcome(own)}{why}")
        return found

    def check(self, recording, report):
        vendor, exchanges = recording["vendor"], {}
        counts = report.counts[vendor]
        counts["found"] += 1
        for number, exchange in enumerate(recording["exchanges"]):
            if reason := _why_not_compared(vendor, exchange):
                report.left_out[vendor][reason] += 1
            else:
                exchanges[number] = exchange
        if reason := _why_left_out(vendor, exchanges.values()) if exchanges else "held nothing to compare":
            report.left_out[vendor][f"sequences that {reason}"] += 1
            return
        differences = self.differences(vendor, exchanges, SLACK[0])
        if differences and vendor == "anthropic":
            agrees = any(not self.differences(vendor, exchanges, slack) for slack in SLACK[1:])
            counts["near a minimum"] += agrees
            differences = [] if agrees else differences
        counts["disagreed" if differences else "agreed"] += 1
        report.outcomes[vendor].update(map(outcome, exchanges.values()))
        report.mismatches += [f"{recording['source']}: {difference}" for difference in differences]


def replay(recordings):
    report = Report()
    with (
        Emulator(speed=0, keep_bodies=False) as emu,
        closing(HTTPConnection("127.0.0.1", emu.port)) as connection,
    ):
        emu.check_signatures = False
        player = Player(emu, connection)
        for recording in recordings:
            if any(_uses_cache(recording["vendor"], exchange) for exchange in recording["exchanges"]):
                player.check(recording, report)
    return report


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with gzip.open(sys.argv[1], "rt", encoding="utf-8") as lines:
        result = replay([json.loads(line) for line in lines])
    print(result)
    sys.exit(1 if result.mismatches else 0)
