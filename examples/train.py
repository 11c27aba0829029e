"""Trains a small network on made-up data, and says what it sees of its GPU.

    gpuslice run --share 1/4 -- python examples/train.py

Nothing here knows about gpuslice. On the simulator kernels compute nothing, so the loss reads as 0.
"""

import torch
from torch import nn

STEPS, BATCH, WIDTH, CLASSES = 100, 512, 1024, 10
GIB = 1 << 30


def main() -> None:
    gpu = torch.cuda.get_device_properties(0)
    print(f"{gpu.name}: {gpu.total_memory / GIB:.2f} GiB")

    model = nn.Sequential(
        nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, CLASSES)
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, STEPS + 1):
        inputs = torch.randn(BATCH, WIDTH, device="cuda")
        labels = inputs[:, :CLASSES].argmax(dim=1)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    free, total = torch.cuda.mem_get_info()
    print(f"{(total - free) / GIB:.2f} GiB in use")


if __name__ == "__main__":
    main()
