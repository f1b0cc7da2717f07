"""One prompt, one result."""

from temporalio import workflow
from temporalio.common import RawValue

from warmloop.records import names
from warmloop.records.transcript import Ref
from warmloop.records.wire import encode
from warmloop.workflows.session import Session, any_arguments
from warmloop.workflows.steps import refuse


@workflow.defn(name=names.RUN)
class Run(Session):
    @workflow.run
    @any_arguments
    async def run(self, value: RawValue) -> RawValue:
        submission = self.begin(value)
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
