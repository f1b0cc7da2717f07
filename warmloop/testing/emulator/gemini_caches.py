"""Gemini's explicit caches: the `cachedContents` resource."""

from datetime import UTC, datetime

from warmloop.testing.emulator import models
from warmloop.testing.emulator.faults import Rejected
from warmloop.testing.emulator.gemini import Google, get, read_blocks, tool_mode
from warmloop.testing.emulator.prompt import Json, digest
from warmloop.testing.emulator.state import GeminiCache

DEFAULT_TTL = "3600s"
PAGE_SIZE = 10


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class CachedContents(Google):
    def perform(self) -> Json:
        self.authenticate()
        if not self.serves_caches:
            raise Rejected("Requested entity was not found.", 404)
        method, name = self.exchange.method, self.route["name"]
        if not name:
            return self._describe(self._create()) if method == "POST" else self._page()
        cache = self.find_cache(name)
        if cache is None:
            raise self.cache_is_lost()
        if method == "DELETE":
            cache.delete()
            return {}
        if method == "PATCH":
            cache.expires_at, cache.updated_at = self._expiry(), self.exchange.at
        return self._describe(cache)

    def _expiry(self) -> float:
        if moment := get(self.body, "expireTime"):
            return datetime.fromisoformat(moment).timestamp()
        ttl = self.body.get("ttl") or DEFAULT_TTL
        seconds = float(ttl.removesuffix("s"))
        if not ttl.endswith("s") or seconds < (60 if self.vertex else 0):
            raise Rejected(f"Invalid value at 'cached_content.ttl': {ttl}")
        return self.exchange.at + seconds

    def _create(self) -> GeminiCache:
        body, caches, at = self.body, self.state.caches, self.exchange.at
        model, blocks = body["model"].rpartition("/")[2], read_blocks(body)
        self.exchange.input_tokens = tokens = self.size(blocks)
        minimum = models.gemini(model, vertex=self.vertex).explicit_minimum
        if minimum is None:
            raise Rejected(f"models/{model} is not found, or is not supported for createCachedContent.", 404)
        if tokens < minimum:
            raise Rejected(
                f"The cached content is of {tokens} tokens. "
                f"The minimum token count to start caching is {minimum}."
                if self.vertex
                else f"Cached content is too small. "
                f"total_token_count={tokens}, min_total_token_count={minimum}"
            )
        if self.vertex and not any(block.role == "user" for block in blocks):
            raise Rejected("CachedContent must have at least one content with the role user.")
        if len(get(body, "displayName") or "") > 128:
            raise Rejected(
                "* CreateCachedContentRequest.cached_content.display_name: at most 128 characters."
            )
        for old in caches:
            if not old.live:
                old.blocks = []
        cache = GeminiCache(
            name=f"{self.route['project']}cachedContents/{digest(len(caches), at).hex()[:20]}",
            display_name=get(body, "displayName") or "",
            model=model,
            tokens=tokens,
            created_at=at,
            updated_at=at,
            expires_at=self._expiry(),
            account=self.account,
            blocks=blocks,
            tools_allowed=tool_mode(body) != "NONE",
            clock=self.state.clock,
        )
        caches.append(cache)
        return cache

    def _page(self) -> Json:
        """A page token is the creation number of the next cache, so deletes between pages skip nothing."""
        size = int(self.route.get("pageSize") or 0) or PAGE_SIZE
        numbers = {cache.name: number for number, cache in enumerate(self.state.caches)}
        newest = int(self.route.get("pageToken") or len(numbers))
        rest = [cache for cache in self.own_caches() if numbers[cache.name] <= newest]
        page: Json = {"cachedContents": [self._describe(cache) for cache in rest[:size]]} if rest else {}
        return page | ({"nextPageToken": str(numbers[rest[size].name])} if rest[size:] else {})

    def _describe(self, cache: GeminiCache) -> Json:
        owner = f"{self.route['project']}publishers/google/" if self.vertex else ""
        return {
            "name": cache.name,
            "model": f"{owner}models/{cache.model}",
            "displayName": cache.display_name,
            "createTime": _timestamp(cache.created_at),
            "updateTime": _timestamp(cache.updated_at),
            "expireTime": _timestamp(cache.expires_at),
            "usageMetadata": {"totalTokenCount": cache.tokens},
        }
