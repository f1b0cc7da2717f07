"""Making room in the context window, rarely and in bulk."""

from temporalio.exceptions import ApplicationError

from warmloop.records import names
from warmloop.records.calls import ModelResult
from warmloop.records.messages import user_message
from warmloop.records.run import State, Turn
from warmloop.records.transcript import MAX_TRANSCRIPT_BYTES, Cursor, Entry, Head, Ref, ref, shrink
from warmloop.workflows.model import Model
from warmloop.workflows.steps import refuse

INSTRUCTION = user_message(
    "This conversation is about to be replaced by a summary, to free context. Write that summary now, as "
    "plain text, and call no tool. Include the user's goals and constraints, what was done and found, "
    "exact names, ids and figures that may be needed again, and what remains to do."
)

# Early enough that one more step of large results still fits.
COMPACT_AT_BYTES = MAX_TRANSCRIPT_BYTES * 3 // 4


def is_due(model: Model) -> bool:
    state, threshold = model.state, model.state.plan.compact_at
    if threshold is None or state.last is None or state.unanswered:
        return False
    if state.cursor.base.size > COMPACT_AT_BYTES:
        return True
    # Without a real gain, a large fixed prefix would be summarised at every step.
    gain = state.last.usage.input_tokens - state.floor_tokens
    return 0 < threshold <= model.next_prompt_tokens() and gain >= threshold / 4


async def compact(model: Model, turn: Turn) -> None:
    """Replace what has been sent by a summary. What came since is kept word for word."""
    state = model.state
    upto, kept = state.cursor.base, state.cursor.new
    result = await _summarize(model, upto)
    if result is None and state.last and state.last.call.prompt.base.count:
        # The last request left no room for the instruction, so the cut is made one step earlier.
        upto, kept = state.last.call.prompt.base, (*state.last.call.prompt.new, *kept)
        result = await _summarize(model, upto)
    if result is None:
        raise refuse("The transcript is too long for the model to summarise", names.OVERFLOW)
    entries: list[Entry] = [result.whole or shrink(result.message), *kept]
    task = ref(turn.prompt)
    small = (
        task.tokens <= max(state.plan.compact_at or 0, 20_000) // 10 and task.size < COMPACT_AT_BYTES // 10
    )
    if small and task not in map(ref, kept):
        entries.insert(0, turn.prompt)
    restart(model, Cursor(definition=state.cursor.definition, new=tuple(entries), unsigned=len(entries)))
    state.context = ""


def restart(model: Model, cursor: Cursor) -> None:
    """Go on with a prompt that shares no history with the last request."""
    state = model.state
    state.cursor, state.last, state.unanswered = cursor, None, None
    state.ttl_seconds = state.plan.fixed_ttl


async def _summarize(model: Model, upto: Head) -> ModelResult | None:
    """The last request and one instruction, so that it reads the cache. `None` if that does not fit."""
    prompt = model.state.cursor.at(upto).add(INSTRUCTION)
    # Forbidding tools loses the cached messages on some vendors, so it is the second try.
    for forbid_tools in (False, True):
        try:
            result = await model.send(
                model.call(prompt, (upto.count,), purpose="summary", forbid_tools=forbid_tools)
            )
        except ApplicationError as error:
            if error.type == names.OVERFLOW:
                return None
            raise
        if result.stop == "overflow":
            return None
        if result.stop == "end" and result.message.content:
            return result
    raise refuse(f"The model gave no usable summary (it stopped with {result.stop})", "NoSummary")


def drop_results(state: State) -> bool:
    """Replace the last step's large results by a note, when they cannot fit beside even a summary."""
    notes: dict[Entry, Entry] = {
        open.result: open.error(
            f"The tool ran, but its result ({open.result.size:,} bytes) does not fit the context window."
        )
        for open in state.large_results
        if isinstance(open.result, Ref)
    }
    new = tuple(notes.get(entry, entry) for entry in state.cursor.new)
    changed = new != state.cursor.new
    state.cursor, state.unanswered = state.cursor.model_copy(update={"new": new}), None
    return changed
