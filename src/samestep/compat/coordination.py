"""Every private TensorFlow name that `cluster` uses. tests/trainer/test_internals.py pins them."""

from tensorflow.compiler.xla.tsl.protobuf import coordination_config_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import errors


def configure_heartbeats(workers: int, *, join_seconds: float, silence_seconds: float) -> None:
    """Set how long to wait for workers to arrive, and how long one may be silent after that."""
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader="/job:worker/replica:0/task:0",
        cluster_register_timeout_in_ms=int(join_seconds * 1000),
        heartbeat_timeout_in_ms=int(silence_seconds * 1000),
        coordinated_jobs=[coordination_config_pb2.CoordinatedJob(name="worker", num_tasks=workers)],
    )


def abort_collectives(reason: str) -> None:
    """Make every pending and later collective of this process raise. Safe from any thread."""
    context.context().abort_collective_ops(errors.DEADLINE_EXCEEDED, reason)
