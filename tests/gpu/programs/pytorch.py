"""Ordinary PyTorch, which knows nothing of gpuslice."""

import functools
import os
import time

import torch
from torch import nn

MiB = 1 << 20
held = []


def computes():
    """Whether kernels really run, which on a simulated GPU they do not."""
    return (torch.ones(4, device="cuda") * 2).sum().item() == 8


def sizes():
    free, total = torch.cuda.mem_get_info()
    properties = torch.cuda.get_device_properties(0)
    return {"free": free, "total": total, "property": properties.total_memory}


def fill(most):
    """Holds tensors until one is refused, or there are over `most` bytes. Returns their bytes."""
    piece = 64 * MiB
    try:
        while len(held) * piece <= most:
            held.append(torch.zeros(piece, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
    torch.cuda.synchronize()
    return len(held) * piece


def let_go():
    held.clear()
    torch.cuda.synchronize()


def take(size):
    """One tensor, for which the allocator must first give back what it has cached."""
    held.append(torch.zeros(size, dtype=torch.uint8, device="cuda"))
    torch.cuda.synchronize()


class Trainer:
    """A small transformer that learns one batch by heart."""

    def __init__(self, width=256, layers=2, batch=8, length=64, wrap=lambda model: model):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0, batch_first=True)
        encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.model = wrap(nn.Sequential(encoder, nn.Linear(width, 16)).cuda())
        self.optimiser = torch.optim.AdamW(self.model.parameters(), 1e-3, capturable=True)
        self.inputs = torch.randn(batch, length, width).cuda()
        self.targets = torch.randn(batch, length, 16).cuda()

    def step(self):
        self.optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = nn.functional.mse_loss(self.model(self.inputs).float(), self.targets)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def captured(self):
        """A function that takes the same step by replaying a CUDA graph."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = self.step()

        def replay():
            graph.replay()
            return loss

        replay.trainer = self  # The graph uses its tensors.
        return replay


def train(steps, graphs=False):
    trainer = Trainer()
    step = trainer.captured() if graphs else trainer.step
    return [step().item() for _ in range(steps)]


def load_with_workers(batches):
    """Forks workers from a process that has a context. Returns the rows that reached the GPU."""
    torch.zeros(1, device="cuda")
    data = torch.utils.data.TensorDataset(torch.ones(batches * 4, 1024))
    loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=2, pin_memory=True)
    rows = sum(len(batch.cuda(non_blocking=True) + 1) for (batch,) in loader)
    torch.cuda.synchronize()
    return rows


@functools.cache
def workload(name):
    if name in ("eager", "graph"):
        trainer = Trainer(layers=4)  # Hundreds of kernels of a few microseconds.
        return trainer.captured() if name == "graph" else trainer.step
    if name == "large":
        return Trainer(width=1024, layers=4, batch=32, length=512).step
    if name == "cublas":
        matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
        return lambda: matrix @ matrix
    if name == "cudnn":
        images = torch.randn(32, 128, 112, 112, device="cuda", dtype=torch.float16)
        weights = torch.randn(128, 128, 3, 3, device="cuda", dtype=torch.float16)
        return lambda: torch.conv2d(images, weights)
    signals = torch.randn(4096, 4096, device="cuda", dtype=torch.complex64)
    return {"cufft": lambda: torch.fft.fft2(signals)}[name]


def steps_a_second(name, seconds):
    step = workload(name)

    def run(seconds):
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            for _ in range(5):
                step()
            torch.cuda.synchronize()
            steps += 5
        return steps / (time.perf_counter() - began)

    step()
    run(seconds / 4)
    return run(seconds)


def be_a_rank(rendezvous, rank, backend):
    """One of two ranks. Under NCCL each has a GPU of its own, and under Gloo they share one."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(rank if backend == "nccl" else 0)
    torch.distributed.init_process_group(backend, f"file://{rendezvous}", world_size=2, rank=rank)
    trainer = Trainer(wrap=nn.parallel.DistributedDataParallel)
    trainer.inputs += rank
    for _ in range(5):
        trainer.step()
    weights = sum(parameter.sum().item() for parameter in trainer.model.parameters())
    torch.distributed.destroy_process_group()
    return weights
