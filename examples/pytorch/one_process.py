"""One process drives several GPUs: unisono preload --gpus 2 -- python one_process.py"""

import torch
from torch import nn

gpus = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
assert len(gpus) > 1, "PyTorch sees fewer than two GPUs"
values = torch.arange(1000.0)
for gpu in gpus:
    free, total = torch.cuda.mem_get_info(gpu)
    assert free < total == torch.cuda.get_device_properties(gpu).total_memory
    print(f"{gpu}: {torch.cuda.get_device_name(gpu)}, {total >> 20} MiB")
    values = torch.compile(lambda values: values * 2 + 1)(values.to(gpu))
    assert values.device == gpu and torch.cuda.memory_allocated(gpu) > 0
torch.testing.assert_close(values.cpu(), (torch.arange(1000.0) + 1) * 2 ** len(gpus) - 1)
print("copies and compiled kernels: ok")

model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(6, 2)).double().to(gpus[0])
inputs, gradients = torch.randn(4 * len(gpus), 4, 8, dtype=torch.double, device=gpus[0]), []
for form in (model, nn.DataParallel(model)):
    gradients.append(torch.autograd.grad(form(inputs).square().sum(), list(model.parameters())))
torch.testing.assert_close(*gradients)
print("DataParallel: ok")
