"""A small regression, and a check that a job has reached the parameters of one process. Each step takes all rows."""

import torch
from torch import Tensor, nn

ROWS, STEPS, RATE = 32, 3, 0.5


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


def rows() -> list[dict[str, Tensor]]:
    values = torch.randn(ROWS, 2, 16, generator=torch.Generator().manual_seed(1))
    return [{"inputs": inputs, "labels": labels} for inputs, labels in values]


def check(model: nn.Module, ranks: int) -> None:
    assert ranks > 1, "start at least two ranks"
    alone, batch = Model(), torch.utils.data.default_collate(rows())
    optimizer = torch.optim.SGD(alone.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        alone(**batch)["loss"].backward()
        optimizer.step()
    for actual, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-5)
    print(f"one of {ranks} ranks has the parameters of one process", flush=True)
