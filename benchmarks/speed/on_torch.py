"""PyTorch, eager. For several devices: DistributedDataParallel, with a process for each."""

import itertools
import os
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # Optimizers import it late, and importing is not timed.
import torch_models
from PIL import Image
from workloads import ADAM, JPEG_INPUT, SGD


def decoded(folder):
    """All in memory, once: the fastest input that there can be."""
    paths = sorted(Path(folder).glob("*/*.jpg"))
    pixels = [np.asarray(Image.open(path).resize((JPEG_INPUT, JPEG_INPUT))) for path in paths]
    return np.stack(pixels), np.array([int(path.parent.name) for path in paths])


def train(trial):
    workload, rank, count = trial.workload, trial.rank, len(trial.addresses)
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // count))
    arrays = None if workload.name == "jpeg" else workload.arrays()
    trial.begin()
    arrays = decoded(trial.folder) if arrays is None else arrays
    columns = list(map(torch.from_numpy, arrays if isinstance(arrays, tuple) else [arrays]))
    model = torch_models.MODELS[workload.name]().to(device, memory_format=torch.channels_last)
    if count > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        backend = "nccl" if device.type == "cuda" else "gloo"
        address = f"tcp://{trial.addresses[0]}"
        torch.distributed.init_process_group(backend, address, world_size=count, rank=rank)
        model = torch.nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False)
    if workload.uses_adam:
        optimizer = torch.optim.Adam(model.parameters(), ADAM["learning_rate"], fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), *SGD.values(), fused=True)
    for epoch in itertools.count():
        order = torch.randperm(workload.rows, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(workload.batch):
            optimizer.zero_grad()
            loss = model(*(column[batch[rank::count]].to(device) for column in columns))
            loss.backward()
            optimizer.step()
            trial.stepped()
        loss.item()  # Waits for a GPU.
        trial.stepped()
        trial.epoch_ended()
