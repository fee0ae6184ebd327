"""A Lightning run that loses no step to a drain. lightning.yaml runs it."""

import os

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

import toy
from gang_stop import Checkpoints, Stop


class SaveAndStop(Callback):
    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Any sooner, and Lightning would put its own handler on top.
        self.stop = Stop()
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if trainer.global_step == self.step:
            return  # Gradients are still accumulating.
        self.step = step = trainer.global_step
        toy.say(f"step {step}")
        stopping = self.stop.agreed()
        if stopping or step % toy.SAVE_EVERY == 0:
            self.save(trainer)
        if stopping:
            self.stop.exit()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        draft = self.checkpoints.draft(trainer.global_step)
        trainer.save_checkpoint(draft / "state.ckpt")
        self.checkpoints.publish(trainer.global_step)


class Module(LightningModule):
    def __init__(self, done: int) -> None:
        super().__init__()
        self.model = toy.Model()
        self.done = done

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss: Tensor = self.model(**batch)["loss"]
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self) -> DataLoader[dict[str, Tensor]]:
        # Lightning does not restore a plain DataLoader's place in its epoch.
        return DataLoader(
            toy.Samples(),
            batch_sampler=toy.batches(self.done),
            num_workers=toy.WORKERS,
            multiprocessing_context="fork",
        )


def main() -> None:
    checkpoints = Checkpoints(toy.CHECKPOINTS)
    latest = checkpoints.latest()
    module = Module(checkpoints.step())
    trainer = Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=toy.STEPS,
        callbacks=[SaveAndStop(checkpoints)],
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(module, ckpt_path=latest / "state.ckpt" if latest else None)
    toy.say(f"finished with weights {toy.fingerprint(module)}")


if __name__ == "__main__":
    main()
