"""The body of one request, built again from history by the code that sent it."""

import dataclasses

from pydantic_core import to_json

from warmloop.activities.replies import build_request
from warmloop.activities.transcripts import Transcripts
from warmloop.connection import translated
from warmloop.providers import PROVIDERS, make_provider
from warmloop.providers.remote import RemoteProvider
from warmloop.report.ledger import Row
from warmloop.report.offline import placeholder_keys


async def body(row: Row) -> bytes:
    """For a user's own provider, it is what that provider was given."""
    with translated(row.run.workflow_id):
        request = build_request(row.call, await Transcripts().load(row.run, row.call.prompt))
    hint, fate = row.call.cache, row.result and row.result.cache
    if hint and fate:
        request = dataclasses.replace(request, stored_cache=fate.stored_cache)
        refused = [drop.field for drop in fate.dropped if drop.lasting]
        hint = hint.model_copy(update={"omit": tuple(dict.fromkeys((*hint.omit, *refused)))})
    if request.settings.provider not in PROVIDERS:
        return to_json({"request": request, "cache": hint})
    if hint and fate and "diagnostics" not in fate.applied:
        # Claude on a cloud platform goes without it, and history does not name the platform.
        hint = hint.model_copy(update={"omit": (*hint.omit, "diagnostics")})
    with placeholder_keys():
        provider = make_provider(request.settings.provider)
    assert isinstance(provider, RemoteProvider)
    return provider.preview(request, hint)
