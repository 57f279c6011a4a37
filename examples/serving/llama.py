"""A small tensor-parallel Llama that gives a sequence the same bits alone and in a batch: unisono run -n 4 python llama.py

Each rank holds some heads and a slice of the MLP, and `all_reduce_rms_norm` joins their results. It takes the whole batch.
PyTorch's matrix products do not promise the same bits in every batch, so they take one sequence at a time.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from unisono.torch import all_reduce_rms_norm

LAYERS, HIDDEN, HEADS, MLP, VOCABULARY, EPS = 2, 512, 8, 1024, 256, 1e-5
HEAD = HIDDEN // HEADS

Join = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Adds the ranks' partial results to the residual, and gives its norm with these weights."""


class Llama:
    def __init__(self, rank: int, ranks: int, device: torch.device, dtype: torch.dtype, join: Join) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return (torch.randn(*shape, generator=generator) / shape[-1] ** 0.5).bfloat16().to(device, dtype)

        def own(weights: Tensor, dimension: int) -> Tensor:
            return weights.chunk(ranks, dimension)[rank].contiguous()

        self.join, self.embedding, self.head = (
            join,
            own(random(VOCABULARY, HIDDEN), 0),
            random(VOCABULARY, HIDDEN),
        )
        self.first_token = rank * len(self.embedding)
        self.norms = [1 + random(HIDDEN) for _ in range(2 * LAYERS + 1)]
        self.attentions = [
            (own(random(3, HIDDEN, HIDDEN), 1), own(random(HIDDEN, HIDDEN), 1)) for _ in range(LAYERS)
        ]
        self.mlps = [(own(random(2, MLP, HIDDEN), 1), own(random(HIDDEN, MLP), 1)) for _ in range(LAYERS)]

    def embed(self, tokens: Tensor) -> Tensor:
        places = tokens - self.first_token
        is_own = (places >= 0) & (places < len(self.embedding))
        return self.embedding[places * is_own] * is_own[..., None]

    def attend(self, layer: int, rows: Tensor) -> Tensor:
        inner, outer = self.attentions[layer]
        query, key, value = (F.linear(rows, part).unflatten(1, (-1, HEAD)).transpose(0, 1) for part in inner)
        mixed = F.scaled_dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        return F.linear(mixed.transpose(0, 1).flatten(1), outer)

    def feed(self, layer: int, rows: Tensor) -> Tensor:
        (gate, up), down = self.mlps[layer]
        return F.linear(F.silu(F.linear(rows, gate)) * F.linear(rows, up), down)

    def __call__(self, batch: Tensor) -> Tensor:
        partial, norms = self.embed(batch), iter(self.norms)
        residual = torch.zeros_like(partial)
        hidden = self.join(partial, residual, next(norms))
        for layer in range(LAYERS):
            for block in (self.attend, self.feed):
                hidden = self.join(
                    torch.stack([block(layer, rows) for rows in hidden]), residual, next(norms)
                )
        return torch.stack([F.linear(rows, self.head) for rows in hidden])


def rotate(heads: Tensor) -> Tensor:
    rates = 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD)
    angles = torch.outer(torch.arange(heads.shape[1]), rates).repeat(1, 2).to(heads.device)
    low, high = heads.chunk(2, -1)
    return (heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()).to(heads.dtype)


def join_ranks(partial: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    all_reduce_rms_norm(partial, residual, weight, partial, eps=EPS)
    return partial


def join_alone(whole: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(residual.add_(whole), [HIDDEN], weight, EPS)


def check(rank: int, ranks: int, device: torch.device, sequences: int = 33) -> None:
    if HEADS % ranks:
        raise SystemExit(f"the model has {HEADS} heads, which do not divide among {ranks} ranks")
    batch = torch.randint(VOCABULARY, (sequences, 24), generator=torch.Generator().manual_seed(1)).to(device)
    model = Llama(rank, ranks, device, torch.bfloat16, join_ranks)
    together = model(batch)
    for part in (slice(0, 1), slice(sequences - 1, sequences), slice(1, 4)):
        assert torch.equal(model(batch[part]), together[part]), "a sequence's logits depend on its batch"
    whole = Llama(0, 1, device, torch.float32, join_alone)(batch[:2])
    torch.testing.assert_close(together[:2].float(), whole, rtol=0, atol=0.15)


def main() -> None:
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    dist.init_process_group("unisono")
    check(dist.get_rank(), dist.get_world_size(), device)
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks on {device.type} give a sequence the same logits alone and in a batch"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
