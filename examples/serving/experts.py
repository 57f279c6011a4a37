"""A layer of experts that gives one process's output, bit for bit, however many ranks share it: unisono run -n 4 python experts.py

Each rank holds a run of the tokens and a run of the experts. It also computes the whole layer alone, and compares.
"""

import os

import torch
import torch.distributed as dist
from unisono import deep_ep

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 64, 256, 128, 16, 4


class Layer:
    """The same weights on every rank."""

    def __init__(self, device: torch.device) -> None:
        random = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            return (torch.randn(shape, generator=random) / shape[-2] ** 0.5).to(device)

        self.gate, self.up, self.down = (
            draw(HIDDEN, EXPERTS),
            draw(EXPERTS, HIDDEN, INNER),
            draw(EXPERTS, INNER, HIDDEN),
        )
        self.tokens = (8 * draw(TOKENS, HIDDEN)).bfloat16()
        self.weights, self.choices = (self.tokens.float() @ self.gate).softmax(1).topk(TOP_K)

    def expert(self, number: int, rows: torch.Tensor) -> torch.Tensor:
        return (torch.nn.functional.silu(rows.float() @ self.up[number]) @ self.down[number]).bfloat16()

    def alone(self) -> torch.Tensor:
        answers = self.tokens.new_zeros(TOKENS, TOP_K, HIDDEN)
        for number in range(EXPERTS):
            tokens, columns = torch.where(self.choices == number)
            answers[tokens, columns] = self.expert(number, self.tokens[tokens])
        sums = torch.zeros_like(self.tokens, dtype=torch.float32)
        for column in range(TOP_K):
            sums += answers[:, column].float() * self.weights[:, column, None]
        return sums.bfloat16()

    def shared(self, buffer: deep_ep.Buffer, own: slice) -> torch.Tensor:
        tokens, choices, weights = self.tokens[own], self.choices[own], self.weights[own]
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(
            tokens, choices, len(tokens), EXPERTS, use_fp8=False
        )
        assert isinstance(rows, torch.Tensor)
        # Rows come in the order of the tokens, so an expert sees the very matrix that it would see alone.
        for local, count in enumerate(counts.tolist()):
            rows[local, :count] = self.expert(buffer.rank * len(rows) + local, rows[local, :count])
        return buffer.low_latency_combine(rows, choices, weights, handle)[0]


def check(rank: int, ranks: int, device: torch.device) -> None:
    if EXPERTS % ranks:
        raise SystemExit(f"the layer has {EXPERTS} experts, which do not divide among {ranks} ranks")
    layer, share = Layer(device), TOKENS // ranks
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(share, HIDDEN, ranks, EXPERTS)
    buffer = deep_ep.Buffer(dist.group.WORLD, num_rdma_bytes=size, low_latency_mode=True, device=device)
    own = slice(rank * share, (rank + 1) * share)
    found, expected = layer.shared(buffer, own), layer.alone()[own]
    buffer.destroy()
    assert expected.any() and torch.equal(found, expected), "the output depends on the number of ranks"


def main() -> None:
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    dist.init_process_group("gloo")
    check(dist.get_rank(), dist.get_world_size(), device)
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {device.type} give the bits that one process gives")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
