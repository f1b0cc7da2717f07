"""One worker program for each contender. `inline` as its first argument picks the mode with fewer tasks."""

import os
import sys
from typing import Any

from temporalio.client import Client
from temporalio.service import GrpcCompression
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.speed.workload import QUEUE

INLINE = sys.argv[1:2] == ["inline"]


async def serve_peer(workflow: type, *plugins: Any, activities: Any = ()) -> None:
    """Without the sandbox, which only warmloop pays for here."""
    # As warmloop does on loopback.
    uncompressed = GrpcCompression.NONE
    client = await Client.connect(
        os.environ["TEMPORAL_ADDRESS"], plugins=plugins, grpc_compression=uncompressed
    )
    runner = UnsandboxedWorkflowRunner()
    await Worker(
        client, task_queue=QUEUE, workflows=[workflow], activities=activities, workflow_runner=runner
    ).run()
