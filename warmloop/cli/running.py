"""The commands that start work: `run`, `submit` and `chat`."""

from typing import TYPE_CHECKING, Annotated

import typer

from warmloop.cli import inputs
from warmloop.cli.common import (
    Codec,
    Json,
    Target,
    Wait,
    connect,
    execute,
    load_served,
    note,
    print_json,
    reported,
)
from warmloop.errors import ConfigError

if TYPE_CHECKING:
    from warmloop.client import RunStatus

app = typer.Typer()


def _say_not_again(found: "RunStatus") -> None:
    note(f"Run {found.id} exists already ({found.status}). It is not run again, and this prompt is not used.")


@app.command()
@reported()
def run(
    target: Target,
    prompt: inputs.PromptText,
    id: inputs.Id = None,
    files: inputs.Files = None,
    as_json: Json = False,
    key_salt: inputs.KeySalt = "",
    snapshot: inputs.SnapshotFile = None,
    budget_steps: inputs.BudgetSteps = None,
    budget_tokens: inputs.BudgetTokens = None,
    budget_usd: inputs.BudgetUsd = None,
    codec: Codec = None,
) -> None:
    """Run an agent in this process and print its answer."""
    from warmloop import local
    from warmloop.cli import watching

    asked = inputs.read_prompt(prompt, files)
    options = inputs.start_options(id, key_salt, snapshot, budget_steps, budget_tokens, budget_usd)
    agent = load_served(target)

    async def work() -> None:
        client = await connect(codec)
        if found := await local.existing(client, id):
            _say_not_again(found)
        await watching.say_if_not_ours(client, found, codec)
        watcher = watching.Watcher(client, id, codec, target)
        with watcher.failures(), watcher.interruption():
            result = await watcher.follow(agent.stream(asked, client=client, **options))
        watching.finish(result, as_json=as_json)

    execute(work())


@app.command()
@reported()
def submit(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of an agent that a worker serves.")],
    prompt: inputs.PromptText,
    id: inputs.Id = None,
    task_queue: inputs.TaskQueue = None,
    wait: Wait = False,
    files: inputs.Files = None,
    as_json: Json = False,
    key_salt: inputs.KeySalt = "",
    snapshot: inputs.SnapshotFile = None,
    budget_steps: inputs.BudgetSteps = None,
    budget_tokens: inputs.BudgetTokens = None,
    budget_usd: inputs.BudgetUsd = None,
    codec: Codec = None,
) -> None:
    """Give a run to the workers and print its id."""
    from warmloop import local
    from warmloop.cli import watching
    from warmloop.tools import check_name

    check_name(name, "The agent")
    asked = inputs.read_prompt(prompt, files)
    options = inputs.start_options(id, key_salt, snapshot, budget_steps, budget_tokens, budget_usd)

    async def work() -> None:
        client = await connect(codec)
        found = await local.existing(client, id)
        started = await client.submit(name, asked, task_queue=task_queue, **options)
        if found:
            _say_not_again(found)
        if wait:
            note(f"run {started}  {client.url(started) or ''}")
        elif as_json:
            print_json({"id": started, "existed": found is not None, "url": client.url(started)})
        else:
            print(started, flush=True)
        await watching.say_if_unserved(client, await client.status(started), codec)
        if wait:
            await watching.wait_for(client, started, codec, as_json=as_json)

    execute(work())


@app.command()
@reported()
def chat(
    target: Annotated[
        str,
        typer.Argument(metavar="APP:AGENT|NAME", help="An agent to serve here, or one that workers serve."),
    ],
    id: inputs.Id = None,
    task_queue: inputs.TaskQueue = None,
    key_salt: inputs.KeySalt = "",
    snapshot: inputs.SnapshotFile = None,
    budget_steps: inputs.BudgetSteps = None,
    budget_tokens: inputs.BudgetTokens = None,
    budget_usd: inputs.BudgetUsd = None,
    codec: Codec = None,
) -> None:
    """Talk to an agent, a line for each turn."""
    from warmloop.cli import chatting
    from warmloop.tools import check_name

    options = inputs.start_options(id, key_salt, snapshot, budget_steps, budget_tokens, budget_usd)
    if ":" not in target:
        execute(chatting.remote(check_name(target, "The agent"), task_queue, options, codec))
    elif task_queue:
        raise ConfigError("--task-queue is for an agent that workers serve. Give its name, not APP:AGENT")
    else:
        execute(chatting.in_process(load_served(target), target, options, codec))
