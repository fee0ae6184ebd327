"""A Hugging Face Trainer run that loses no step to a drain. transformers.yaml runs it."""

import os

import torch
from transformers import (
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

import toy
from gang_stop import Checkpoints, Stop


class SaveAndStop(TrainerCallback):
    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints
        self.stopping = False

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.stop = Stop()

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **_: object,
    ) -> None:
        toy.say(f"step {state.global_step}")
        self.stopping = self.stop.agreed()
        control.should_save |= self.stopping

    def on_save(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **_: object,
    ) -> None:
        self.checkpoints.publish(state.global_step)
        if self.stopping:
            self.stop.exit()


def main() -> None:
    checkpoints = Checkpoints(toy.CHECKPOINTS)
    if checkpoints.step() >= toy.STEPS:
        # Trainer would take one step more.
        toy.say(f"finished already; the weights are in {checkpoints.latest()}")
        return
    latest = checkpoints.latest()
    if not torch.cuda.is_available():
        # Trainer would load its optimizer onto "cpu:0", which torch.load refuses.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    model = toy.Model()
    arguments = TrainingArguments(
        # Trainer would resume from a checkpoint of its own that is half written.
        output_dir=str(checkpoints.drafts),
        save_steps=toy.SAVE_EVERY,
        max_steps=toy.STEPS,
        per_device_train_batch_size=toy.BATCH,
        dataloader_num_workers=toy.WORKERS,
        dataloader_multiprocessing_context="fork",
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    callbacks: list[TrainerCallback] = [SaveAndStop(checkpoints)]
    trainer = Trainer(
        model, arguments, train_dataset=toy.Samples(), callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=str(latest) if latest else None)
    toy.say(f"finished with weights {toy.fingerprint(model)}")


if __name__ == "__main__":
    main()
