"""TensorFlow's server for collectives between workers, by its private names."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import errors

_CHIEF = "/job:worker/replica:0/task:0"


def start_server(
    addresses: Sequence[str], rank: int, *, nccl: bool, join_seconds: float, silence_seconds: float
) -> None:
    """Start the runtime as one of several workers, as MultiWorkerMirroredStrategy would.

    It waits `join_seconds` for the others. After that, none may be silent for `silence_seconds`.
    """
    runtime = context.context()
    # The chief is not told of a collective's own wish for NCCL, and knows no other reduce-scatter.
    runtime.configure_collective_ops(
        _CHIEF, use_nccl_communication=nccl, device_filters=(f"/job:worker/task:{rank}",)
    )
    # The module that defines this message has moved from one version to the next.
    jobs = config_pb2.ConfigProto().experimental.coordination_config.coordinated_job_list
    runtime.configure_coordination_service(
        service_type="standalone",
        service_leader=_CHIEF,
        cluster_register_timeout_in_ms=int(join_seconds * 1000),
        heartbeat_timeout_in_ms=int(silence_seconds * 1000),
        coordinated_jobs=[jobs.add(name="worker", num_tasks=len(addresses))],
    )
    runtime.enable_collective_ops(
        tf.train.ServerDef(
            cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
            default_session_config=runtime.config,
            job_name="worker",
            task_index=rank,
            protocol="grpc",
        )
    )
    type(runtime).ensure_initialized(runtime)  # Past whatever waits for the start.


def own_task() -> int | None:
    """The `task` in the names of this process's devices. Without a server they have none."""
    server = context.context()._collective_ops_server_def
    return None if server is None else server.task_index


def abort_collectives(reason: str) -> None:
    """Make every pending and later collective of this process raise. Safe from any thread."""
    context.context().abort_collective_ops(errors.DEADLINE_EXCEEDED, reason)
