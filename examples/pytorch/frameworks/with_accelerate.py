"""Trains with Accelerate, on the GPUs if there are any."""

import torch
from accelerate import Accelerator
from problem import RATE, ROWS, STEPS, Model, check, rows

accelerator, model = Accelerator(cpu=not torch.cuda.is_available()), Model()
loader = torch.utils.data.DataLoader(rows(), ROWS // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE), loader)
for _ in range(STEPS):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
check(model, accelerator.num_processes)
accelerator.end_training()
