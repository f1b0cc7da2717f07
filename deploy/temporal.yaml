# Temporal's dynamic configuration, as on the embedded server.

# The default limit adds about 50 ms to every task.
history.transferProcessorMaxPollRPS:
  - value: 10000
# A worker takes the activities that it schedules, without a trip through the queue.
system.enableActivityEagerExecution:
  - value: true
