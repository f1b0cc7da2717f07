"""A loopback server that answers with whatever it is given, and keeps what it was sent."""

import json
from dataclasses import dataclass, field

from aiohttp import web

from warmloop import providers

CLASSES = {
    "anthropic": "AnthropicProvider",
    "openai": "OpenAIProvider",
    "azure": "AzureProvider",
    "openrouter": "OpenRouterProvider",
    "gemini": "GeminiProvider",
    "openai-compatible": "OpenAICompatibleProvider",
}
KEY = "made-up-key-0123456789"


@dataclass
class Answer:
    body: str | dict
    status: int = 200
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)


def sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return Answer("".join(f"data: {line}\n\n" for line in lines), content_type="text/event-stream")


@dataclass
class Sent:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Canned:
    """Serves `answers` in order, and repeats the last."""

    def __init__(self):
        self.answers, self.sent, self._made = [], [], []

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._serve, access_log=None), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exc_info):
        for provider in self._made:
            await provider.aclose()
        await self._runner.cleanup()

    def play(self, *answers):
        self.answers = [answer if isinstance(answer, Answer) else Answer(answer) for answer in answers]
        self.sent = []

    def provider(self, name, **options):
        self._made.append(
            getattr(providers, CLASSES[name])(**{"api_key": KEY, "base_url": self.url} | options)
        )
        return self._made[-1]

    async def _serve(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.sent.append(Sent(request.method, request.path_qs, headers, await request.content.read()))
        answer = self.answers[min(len(self.sent), len(self.answers)) - 1]
        body = answer.body if isinstance(answer.body, str) else json.dumps(answer.body)
        headers = {"content-type": answer.content_type, **answer.headers}
        return web.Response(status=answer.status, body=body.encode(), headers=headers)
