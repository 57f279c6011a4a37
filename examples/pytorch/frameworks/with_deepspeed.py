"""Trains with DeepSpeed's ZeRO stage 2, on the GPUs if there are any."""

import deepspeed
import torch
from problem import RATE, ROWS, STEPS, Model, check, rows

model = Model()
config = {
    "train_batch_size": ROWS,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    "zero_allow_untested_optimizer": True,
}
optimizer = torch.optim.SGD(model.parameters(), RATE)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
batch = torch.utils.data.default_collate(rows()[engine.global_rank :: engine.world_size])
for _ in range(STEPS):
    engine.backward(engine(**{name: values.to(engine.device) for name, values in batch.items()})["loss"])
    engine.step()
check(model, engine.world_size)
torch.distributed.destroy_process_group()
