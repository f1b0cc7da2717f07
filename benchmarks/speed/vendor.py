"""A vendor that answers at once, on Messages and Responses, streamed or plain.

It never parses a request. The prompt and each tool result open with a mark that names the run, its length
and the step, so the last mark in the body says what comes next.
"""

import json
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmarks.speed.workload import MARK, MODELS, RESULT_BYTES, SYSTEM, TOOLS, answer

Json = dict[str, Any]

OUTPUT_TOKENS = 20


@dataclass(frozen=True)
class Reply:
    id: str
    tokens: int
    cached: int
    text: str = ""
    tool: str = ""
    arguments: str = ""


arrivals: dict[str, list[float]] = defaultdict(list)
cached: dict[str, int] = {}


def next_reply(body: bytes) -> Reply:
    start = body.rindex(MARK.encode()) + len(MARK)
    run, *numbers = body[start : body.index(b";", start)].decode().split("/")
    steps, step = map(int, numbers)
    arrivals[run].append(time.perf_counter())
    tokens = len(body) // 4
    common = f"{run}_{step}", tokens, min(cached.get(run, len(SYSTEM) // 4), tokens)
    cached[run] = tokens
    if step < steps:
        arguments = json.dumps({"job": f"{run}/{steps}/{step + 1}"})
        return Reply(*common, tool=TOOLS[step % len(TOOLS)].__name__, arguments=arguments)
    # The last request proves that nothing was left out.
    whole = all(part.encode() in body for part in (SYSTEM.strip(), *(tool.__name__ for tool in TOOLS)))
    whole &= len(body) > len(SYSTEM) + steps * RESULT_BYTES
    return Reply(*common, text=answer(body.count(MARK.encode()) - 1) if whole else "A part is missing.")


class Handler(BaseHTTPRequestHandler):
    """A blocking read takes a megabyte in one piece, at a fraction of an async server's cost."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        whole, events = PROTOCOLS[self.path.partition("?")[0]]
        reply = next_reply(body)
        # The flag comes before or after the transcript, never inside it.
        if b'"stream":true' in body[: 2 * len(SYSTEM)] + body[-2 * len(SYSTEM) :]:
            frames = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events(reply))
            self._send("text/event-stream", "".join(frames))
        else:
            self._send("application/json", json.dumps(whole(reply)))

    def do_GET(self) -> None:
        self._send("application/json", json.dumps(arrivals))

    def _send(self, kind: str, text: str) -> None:
        self.send_response_only(200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


def message(reply: Reply) -> Json:
    block: Json = {"type": "text", "text": reply.text}
    if reply.tool:
        arguments = json.loads(reply.arguments)
        block = {"type": "tool_use", "id": f"toolu_{reply.id}", "name": reply.tool, "input": arguments}
    return {
        "type": "message",
        "id": f"msg_{reply.id}",
        "role": "assistant",
        "model": MODELS["anthropic"],
        "content": [block],
        "stop_reason": "tool_use" if reply.tool else "end_turn",
        "usage": {
            "input_tokens": 0,
            "cache_read_input_tokens": reply.cached,
            "cache_creation_input_tokens": reply.tokens - reply.cached,
            "output_tokens": OUTPUT_TOKENS,
        },
    }


def message_events(reply: Reply) -> Iterator[Json]:
    whole = message(reply)
    empty, delta = {"text": ""}, {"type": "text_delta", "text": reply.text}
    if reply.tool:
        empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": reply.arguments}
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    yield {"type": "content_block_start", "index": 0, "content_block": whole["content"][0] | empty}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]}
    yield {"type": "message_stop"}


def response(reply: Reply) -> Json:
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    item: Json = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": [text]}
    if reply.tool:
        item = {"type": "function_call", "id": f"fc_{reply.id}", "call_id": f"call_{reply.id}"}
        item |= {"name": reply.tool, "arguments": reply.arguments}
    return {
        "object": "response",
        "id": f"resp_{reply.id}",
        "created_at": 0,
        "model": MODELS["openai"],
        "status": "completed",
        "output": [item | {"status": "completed"}],
        "usage": {
            "input_tokens": reply.tokens,
            "input_tokens_details": {
                "cached_tokens": reply.cached,
                "cache_write_tokens": reply.tokens - reply.cached,
            },
            "output_tokens": OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.tokens + OUTPUT_TOKENS,
        },
    }


def response_events(reply: Reply) -> Iterator[Json]:
    whole = response(reply)
    item, kind = whole["output"][0], "function_call_arguments" if reply.tool else "output_text"
    yield {"type": "response.created", "response": whole | {"status": "in_progress", "output": []}}
    yield {"type": "response.output_item.added", "output_index": 0, "item": item}
    yield {"type": f"response.{kind}.delta", "output_index": 0, "delta": reply.arguments or reply.text}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    yield {"type": "response.completed", "response": whole}


PROTOCOLS = {"/v1/messages": (message, message_events), "/v1/responses": (response, response_events)}

if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    # The socket is inherited, so it takes connections before this process is ready.
    server.socket = socket.socket(fileno=int(sys.argv[1]))
    server.serve_forever()
