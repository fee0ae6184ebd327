"""A plain PyTorch loop that loses no step to a drain. torchrun.yaml runs it."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import toy
from gang_stop import Checkpoints, Stop


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    stop, checkpoints = Stop(), Checkpoints(toy.CHECKPOINTS)

    model = toy.Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    done = checkpoints.step()
    if latest := checkpoints.latest():
        state = torch.load(latest / "state.pt", map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    parallel = DistributedDataParallel(model)
    loader = DataLoader(
        toy.Samples(),
        batch_sampler=toy.batches(done),
        num_workers=toy.WORKERS,
        multiprocessing_context="fork",
    )

    for step, batch in enumerate(loader, done + 1):
        optimizer.zero_grad()
        batch = {name: values.to(device) for name, values in batch.items()}
        parallel(**batch)["loss"].backward()
        optimizer.step()
        toy.say(f"step {step}")

        stopping = stop.agreed()
        if stopping or step % toy.SAVE_EVERY == 0 or step == toy.STEPS:
            if dist.get_rank() == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                }
                torch.save(state, checkpoints.draft(step) / "state.pt")
            checkpoints.publish(step)
        if stopping:
            stop.exit()

    toy.say(f"finished with weights {toy.fingerprint(model)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
