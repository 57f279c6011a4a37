"""Trains with Hugging Face's Trainer, on the GPUs if there are any."""

import os
import tempfile

import torch
from problem import RATE, ROWS, STEPS, Model, check, rows
from transformers import Trainer, TrainingArguments

with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        per_device_train_batch_size=ROWS // int(os.environ["WORLD_SIZE"]),
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(Model(), arguments, train_dataset=rows())
    trainer.train()
check(trainer.model, arguments.world_size)
trainer.accelerator.end_training()
