"""The check of recorded replies can fail."""

import json

from tests.conformance import replies
from tests.conformance.__main__ import main
from warmloop.providers import messages_api

BODY = {"type": "message", "content": [], "stop_reason": "max_tokens", "usage": {"input_tokens": 3}}


def recording(path="/v1/messages"):
    exchange = {
        "method": "POST",
        "path": path,
        "request": "{}",
        "status": 200,
        "content_type": "application/json",
    }
    return {"source": "made-up", "vendor": "anthropic", "exchanges": [exchange | {"body": json.dumps(BODY)}]}


def test_a_provider_that_misreads_a_reply_fails_the_command(tmp_path, monkeypatch, capsys):
    path = tmp_path / "recordings.jsonl"
    path.write_text(json.dumps(recording()))
    assert main([str(path)]) == 0
    monkeypatch.setitem(messages_api._STOPS, "max_tokens", "end")
    assert main([str(path)]) == 1
    assert "made-up #0: stop is 'end', not 'length'" in capsys.readouterr().out


async def test_too_many_skips_or_no_recording_at_all_is_a_failure():
    tally = await replies.check([recording(), recording("/v1/embeddings")])
    assert not tally.passed
    assert "skipped 1: an endpoint that no provider calls" in str(tally)
    assert not (await replies.check([])).passed
