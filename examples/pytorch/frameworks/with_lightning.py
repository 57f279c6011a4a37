"""Trains with Lightning, which starts a rank for each GPU, or two on the CPU."""

import lightning
import torch
from problem import RATE, ROWS, STEPS, Model, check, rows
from torch import Tensor


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), RATE)


trainer = lightning.Trainer(
    devices=torch.cuda.device_count() or 2, strategy="ddp", max_steps=STEPS, barebones=True
)
module = Module()
trainer.fit(module, torch.utils.data.DataLoader(rows(), ROWS // trainer.world_size))
check(module, trainer.world_size)
