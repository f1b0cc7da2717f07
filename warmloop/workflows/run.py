"""One prompt, one result."""

import json
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue

from warmloop.records import names
from warmloop.records.transcript import Ref
from warmloop.records.wire import encode
from warmloop.workflows.session import Session
from warmloop.workflows.steps import refuse


# Input that is not JSON fails the run. By default it would fail the task, again and again.
@workflow.defn(name=names.RUN, failure_exception_types=[json.JSONDecodeError, UnicodeDecodeError])
class Run(Session):
    @workflow.run
    async def run(self, *arguments: Any) -> RawValue:
        submission = self.accept(arguments)
        turn = (submission.state and submission.state.turn) or submission.turn("")
        if turn is None:
            raise refuse("The input is not valid: prompt: Field required")
        if isinstance(submission.prompt, Ref):
            await self.uploaded(submission.prompt.digest)
        loop = await self.open()
        result = await self.serve(loop, turn)
        if result is None:
            self.roll_over(loop.state)
        return encode(result, full=True)
