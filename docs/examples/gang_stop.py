"""Stops a torch.distributed job at one step on SIGTERM, and keeps its checkpoints whole.

Copy this file beside your training script. Every rank makes every call.
"""

import multiprocessing.util
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

# torchrun signals each rank's process group, and a DataLoader worker that is in it dies.
multiprocessing.util.register_after_fork(os, lambda _: os.setpgrp())


class Stop:
    """Make one when training starts. It replaces any other handler of SIGTERM."""

    def __init__(self) -> None:
        self._signalled = False
        signal.signal(signal.SIGTERM, self._note)
        # On the CPU, so that asking never waits for a GPU.
        self._group = dist.new_group(backend="gloo")

    def _note(self, *_: object) -> None:
        self._signalled = True

    def agreed(self) -> bool:
        """Whether any rank has been signalled. Ask once after each optimizer step."""
        flag = torch.tensor(int(self._signalled))
        dist.all_reduce(flag, op=dist.ReduceOp.MAX, group=self._group)
        return bool(flag)

    def exit(self, patience: float = 120) -> NoReturn:
        """Ends this rank with a failure, since a success would complete the Job."""
        # The signal comes after the pod's DisruptionTarget condition. To end
        # without that condition would spend one of the Job's retries.
        if not self._signalled:
            print("stopped with another rank; waiting for SIGTERM", flush=True)
        deadline = time.monotonic() + patience
        while not self._signalled and time.monotonic() < deadline:
            time.sleep(0.05)
        sys.exit(128 + signal.SIGTERM)


class Checkpoints:
    """A folder that all ranks share. Write into a `draft`, and then `publish` it."""

    def __init__(self, root: str | Path, keep: int = 2) -> None:
        self.root = Path(root)
        self.drafts = self.root / "drafts"
        self._keep = keep

    def _published(self) -> list[Path]:
        return sorted(self.root.glob("step-" + "[0-9]" * 10))

    def latest(self) -> Path | None:
        """The newest whole checkpoint."""
        return max(self._published(), default=None)

    def step(self) -> int:
        """The number of steps that it holds."""
        latest = self.latest()
        return int(latest.name.removeprefix("step-")) if latest else 0

    def draft(self, step: int) -> Path:
        """The folder to save `step` in."""
        # One name for each step, since NFS clients remember what a name led to.
        folder = self.drafts / f"checkpoint-{step}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def publish(self, step: int) -> None:
        """Makes that draft the latest checkpoint, and removes old and abandoned ones."""
        dist.barrier()
        if dist.get_rank() == 0:
            draft = self.drafts / f"checkpoint-{step}"
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            published = self.root / f"step-{step:010}"
            _move(draft, published)
            _sync(self.root)
            print(f"saved {published}", flush=True)
            abandoned = self.drafts.glob("checkpoint-*")
            for old in [*self._published()[: -self._keep], *abandoned]:
                shutil.rmtree(old, ignore_errors=True)
        dist.barrier()


def _move(source: Path, target: Path) -> None:
    """One rename, unless the step was published before. Its files are then added to."""
    if source.is_dir() and target.is_dir():
        for entry in source.iterdir():
            _move(entry, target / entry.name)
        _sync(target)
    else:
        source.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
