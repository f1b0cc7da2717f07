"""The replay of recorded sequences, on made-up recordings: it must be able to fail."""

import json

from tests.conformance.sequences import replay
from tests.emulator.talks import marked, tokens

CACHES = "/v1beta/cachedContents"
NOON = "2026-01-01T12:00:00Z"


def exchange(method, path, request, body, status=200):
    request = json.dumps(request) if request else ""
    return {"method": method, "path": path, "request": request, "status": status, "body": json.dumps(body)}


def claude(*usages, size=2000):
    messages = [{"role": "user", "content": [marked(tokens(size))]}]
    request = {"model": "claude-sonnet-4-6", "max_tokens": 50, "messages": messages}
    names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    bodies = [{"usage": dict(zip(names, usage, strict=True))} for usage in usages]
    exchanges = [exchange("POST", "/v1/messages", request, body) for body in bodies]
    return {"source": "made up", "vendor": "anthropic", "exchanges": exchanges}


def gemini(*later):
    request = {"model": "models/gemini-2.5-flash", "contents": [{"parts": [{"text": tokens(900)}]}]}
    times = {"createTime": NOON, "updateTime": NOON, "expireTime": "2026-01-01T13:00:00Z"}
    made = {"name": "cachedContents/theirs", **times, "usageMetadata": {"totalTokenCount": 1100}}
    create = exchange("POST", CACHES, request | {"expireTime": times["expireTime"]}, made)
    return {"source": "made up", "vendor": "gemini", "exchanges": [create, *later]}


def test_sizes_follow_the_recordings_own_counts():
    report = replay([claude((3, 1100, 0), (3, 0, 1100), size=600), claude((700, 0, 0), (700, 0, 0))])
    assert (report.counts["anthropic"]["agreed"], report.mismatches) == (2, [])


def test_a_vendor_that_behaves_otherwise_is_a_mismatch():
    report = replay([claude((3, 2000, 0), (3, 2000, 0)), claude((3, 600, 0), (3, 0, 600))])
    assert report.mismatches == [
        "made up: exchange 1: vendor miss, emulator hit",
        "made up: exchange 1: vendor hit, emulator miss",
    ]


def test_a_warm_start_is_counted_and_left_out():
    report = replay([claude((3, 0, 2000))])
    assert report.left_out["anthropic"] == {"sequences that began on a warm cache": 1}


def test_gemini_names_times_and_page_tokens_are_translated():
    delete = exchange("DELETE", f"{CACHES}/theirs", None, {})
    page = exchange("GET", f"{CACHES}?pageSize=1&pageToken=theirs", None, {})
    gone = exchange(
        "DELETE", f"{CACHES}/theirs", None, {"error": {"message": "CachedContent not found"}}, 403
    )
    assert replay([gemini(page, delete, gone)]).mismatches == []
    assert replay([gemini(delete, delete)]).counts["gemini"]["disagreed"] == 1
