"""What stands in for your model and your data in the example scripts."""

import hashlib
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset

STEPS = int(os.environ.get("STEPS", "3000"))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", "0.1"))
CHECKPOINTS = os.environ.get("CHECKPOINTS", "checkpoints")
SAVE_EVERY = 500
BATCH = 8
WORKERS = 2


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


class Samples(Dataset[dict[str, Tensor]]):
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        time.sleep(STEP_SECONDS * WORKERS / BATCH)
        inputs = torch.randn(16, generator=torch.Generator().manual_seed(index))
        return {"inputs": inputs, "labels": inputs.sin().sum(0, keepdim=True)}


def batches(done: int) -> Iterator[list[int]]:
    """This rank's samples for each step after `done`. They depend on the step alone."""
    for step in range(done, STEPS):
        seed = torch.Generator().manual_seed(step)
        shape = (dist.get_world_size(), BATCH)
        drawn = torch.randint(len(Samples()), shape, generator=seed)
        yield drawn[dist.get_rank()].tolist()


def say(text: str) -> None:
    if os.environ["RANK"] == "0":
        print(text, flush=True)


def fingerprint(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters())
    return hashlib.sha256(str(weights.tolist()).encode()).hexdigest()[:16]
