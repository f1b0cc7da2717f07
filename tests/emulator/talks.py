"""A conversation through each real SDK, which sends every reply back as the vendor asks."""

import ssl

import anthropic
import openai
from google import genai
from google.oauth2.credentials import Credentials
from openai.lib.streaming.chat import ChatCompletionStreamState

SYSTEM = "Answer from the handbook. " * 1400
NO_ROOTS = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
"""Nothing here uses TLS, and loading the root certificates for each client is slow."""
SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "integer"}}}


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def marked(words, ttl="5m"):
    return text(words, cache_control={"type": "ephemeral", "ttl": ttl})


def tokens(count, letter="x"):
    return letter * (4 * count)


class Talk:
    """`send` gives the reply's text, and leaves its calls and stop reason on the object."""

    def __init__(self, emu, model, stream=False, key="key", system=SYSTEM):
        self.emu, self.model, self.stream, self.system = emu, model, stream, system
        self.client = self.connect(key)
        self.history, self.calls, self.deltas = [], [], []

    def ask(self, words, **options):
        self.history.append({"role": "user", "content": words})
        return self.send(**options)

    def answer(self, result, **options):
        self.history += self.results(result)
        return self.send(**options)


class Messages(Talk):
    def connect(self, key):
        return anthropic.Anthropic(base_url=self.emu.base_url("anthropic"), api_key=key, max_retries=0)

    def send(self, **options):
        *earlier, last = self.history
        *parts, tail = [text(last["content"])] if isinstance(last["content"], str) else last["content"]
        last = last | {"content": [*parts, tail | {"cache_control": {"type": "ephemeral"}}]}
        request = {
            "model": self.model,
            "max_tokens": 4000,
            "system": self.system,
            "tools": [{"name": "look", "input_schema": SCHEMA}],
            "messages": [*earlier, last],
        } | options
        if self.stream:
            with self.client.messages.stream(**request) as stream:
                self.deltas = list(stream.text_stream)
                self.reply = stream.get_final_message()
        else:
            self.reply = self.client.messages.create(**request)
        content, usage = self.reply.content, self.reply.usage
        self.history.append({"role": "assistant", "content": [part.to_dict() for part in content]})
        self.calls, self.stop = (
            [part.id for part in content if part.type == "tool_use"],
            self.reply.stop_reason,
        )
        self.read = usage.cache_read_input_tokens
        self.total = usage.input_tokens + self.read + usage.cache_creation_input_tokens
        return "".join(part.text for part in content if part.type == "text")

    def results(self, result):
        parts = [{"type": "tool_result", "tool_use_id": call, "content": result} for call in self.calls]
        return [{"role": "user", "content": parts}]


class Bedrock(Messages):
    def connect(self, key):
        return anthropic.AnthropicBedrock(
            base_url=self.emu.base_url("anthropic"),
            aws_access_key=key,
            aws_secret_key="secret",
            aws_region="us-east-1",
            max_retries=0,
        )


class VertexClaude(Messages):
    def connect(self, key):
        url = self.emu.base_url("anthropic")
        return anthropic.AnthropicVertex(
            base_url=url, project_id=key, region="global", access_token="t", max_retries=0
        )


class Responses(Talk):
    vendor = "openai"

    def connect(self, key):
        return openai.OpenAI(base_url=self.emu.base_url(self.vendor), api_key=key, max_retries=0)

    def send(self, **options):
        request = {
            "model": self.model,
            "store": False,
            "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}],
            "input": [{"role": "developer", "content": self.system}, *self.history],
        } | options
        if self.stream:
            with self.client.responses.stream(**request) as stream:
                events = list(stream)
            self.deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            self.reply = events[-1].response
        else:
            self.reply = self.client.responses.create(**request)
        reply = self.reply
        self.history += [item.to_dict(warnings=False) for item in reply.output]
        self.calls = [item.call_id for item in reply.output if item.type == "function_call"]
        self.stop = reply.incomplete_details.reason if reply.incomplete_details else reply.status
        self.read, self.total = reply.usage.input_tokens_details.cached_tokens, reply.usage.input_tokens
        return reply.output_text

    def results(self, result):
        return [{"type": "function_call_output", "call_id": call, "output": result} for call in self.calls]


class Azure(Responses):
    vendor = "azure"


class Chat(Responses):
    def send(self, **options):
        request = {
            "model": self.model,
            "tools": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}],
            "messages": [{"role": "system", "content": self.system}, *self.history],
        } | options
        if self.stream:
            state = ChatCompletionStreamState()
            usage = {"include_usage": True}
            chunks = list(self.client.chat.completions.create(**request, stream=True, stream_options=usage))
            self.deltas = [
                c.choices[0].delta.content for c in chunks if c.choices and c.choices[0].delta.content
            ]
            for chunk in chunks:
                state.handle_chunk(chunk)
            self.reply = state.current_completion_snapshot
        else:
            self.reply = self.client.chat.completions.create(**request)
        choice, usage = self.reply.choices[0], self.reply.usage
        self.history.append(choice.message.to_dict())
        self.calls, self.stop = [call.id for call in choice.message.tool_calls or ()], choice.finish_reason
        self.read = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        self.total = usage.prompt_tokens
        return choice.message.content

    def results(self, result):
        return [{"role": "tool", "tool_call_id": call, "content": result} for call in self.calls]


class Compatible(Chat):
    vendor = "openai-compatible"


class OpenRouter(Chat):
    vendor = "openrouter"

    def send(self, **options):
        body = {"session_id": "one", "cache_control": {"type": "ephemeral"}}
        return super().send(**{"extra_body": body} | options)


class Gemini(Talk):
    def http_options(self):
        both = NO_ROOTS | {"ssl": NO_ROOTS["verify"]}
        return {"base_url": self.emu.base_url("gemini"), "client_args": NO_ROOTS, "async_client_args": both}

    def connect(self, key):
        options = self.http_options() | {"api_version": "v1beta"}
        return genai.Client(vertexai=False, api_key=key, http_options=options)

    def ask(self, words, **options):
        self.history.append({"role": "user", "parts": [{"text": words}]})
        return self.send(**options)

    def send(self, **options):
        tools = [{"function_declarations": [{"name": "look", "parameters_json_schema": SCHEMA}]}]
        config = {"system_instruction": self.system, "tools": tools} | options
        request = {"model": self.model, "contents": self.history, "config": config}
        models = self.client.models
        chunks = (
            list(models.generate_content_stream(**request))
            if self.stream
            else [models.generate_content(**request)]
        )
        self.reply, usage = chunks[-1], chunks[-1].usage_metadata
        parts = [part for chunk in chunks for part in chunk.candidates[0].content.parts or ()]
        self.history.append({"role": "model", "parts": parts})
        self.calls = [part.function_call for part in parts if part.function_call]
        self.stop = self.reply.candidates[0].finish_reason
        self.read, self.total = usage.cached_content_token_count or 0, usage.prompt_token_count
        self.deltas = [part.text for part in parts if part.text]
        return "".join(self.deltas)

    def results(self, result):
        answers = [{"id": call.id, "name": call.name, "response": {"output": result}} for call in self.calls]
        return [{"role": "user", "parts": [{"function_response": answer} for answer in answers]}]


class VertexGemini(Gemini):
    def connect(self, key):
        return genai.Client(
            vertexai=True,
            project=key,
            location="us-central1",
            credentials=Credentials("token"),
            http_options=self.http_options(),
        )


EVERY = {
    "anthropic": (Messages, "claude-sonnet-5-6"),
    "bedrock": (Bedrock, "us.anthropic.claude-opus-5-5-v1:0"),
    "vertex-claude": (VertexClaude, "claude-haiku-4-5@20251001"),
    "responses": (Responses, "gpt-6.2-sol"),
    "responses-old": (Responses, "gpt-5.4"),
    "azure": (Azure, "gpt-5.6-sol"),
    "chat": (Chat, "gpt-5.4"),
    "openrouter-claude": (OpenRouter, "anthropic/claude-sonnet-5.5"),
    "openrouter-gpt": (OpenRouter, "openai/gpt-6.2-sol"),
    "vllm": (Compatible, "qwen3-32b"),
    "deepseek": (Compatible, "deepseek-v4-pro"),
    "gemini": (Gemini, "gemini-3.8-flash"),
    "vertex-gemini": (VertexGemini, "gemini-3.8-flash"),
}
