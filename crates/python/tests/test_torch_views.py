"""PyTorch's tensors whose bytes are not their values, given to communicators, heaps and patterns."""

import pytest
import torch
import unisono
from ranks import DEVICE, communicators, heaps


def negated(values: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(-values)


def conjugated(values: torch.Tensor) -> torch.Tensor:
    return values.conj_physical().conj()


@communicators(2, device=DEVICE)
def test_views_count_with_their_values(on: unisono.Communicator) -> None:
    real, peer = torch.arange(1.0, 9, device=on.device).view(2, 4), 1 - on.rank
    for everyones, lazy in [(real, negated), (torch.complex(real, real + 1), conjugated)]:
        # Rank 0 alone has views, so that two mistakes cannot cancel.
        view, own = (torch.clone if on.rank else lazy), everyones[on.rank]
        on.all_reduce(result := view(own))
        assert torch.equal(result, everyones.sum(0))
        on.all_to_all_v(view(own), [2, 2], result, [2, 2])
        assert torch.equal(result, everyones.view(2, 2, 2)[:, on.rank].flatten())
        with on.group() as group:
            group.send(view(own), peer)
            group.receive(result, peer)
        assert torch.equal(result, everyones[peer])
        whole = view(own.expand(2, 4).contiguous())
        on.all_gather(whole[on.rank], whole)
        assert torch.equal(whole, everyones)
    on.all_reduce(result := real[0].clone(), scale=negated(real[0, 1:2]))
    assert torch.equal(result, 4 * real[0])


@communicators(1, device=DEVICE)
def test_views_that_a_copy_cannot_stand_in_for(on: unisono.Communicator) -> None:
    values = torch.ones(4, device=on.device)
    with pytest.raises(ValueError, match="not contiguous"):
        on.all_reduce(torch._neg_view(values[::2]))
    with pytest.raises(ValueError, match="shares memory"), on.group() as group:
        group.all_reduce(values, scale=2)
        group.all_reduce(torch._neg_view(values))
    with pytest.raises((TypeError, ValueError), match="the input (has no memory|cannot be borrowed)"):
        on.all_reduce(torch._efficientzerotensor(4, device=on.device), values)


@heaps(1, device=DEVICE)
def test_views_in_a_heap_and_a_pattern(heap: unisono.Heap) -> None:
    values, place = torch.arange(1.0, 5, device=heap.device), torch.from_dlpack(heap.zeros(4, "float32"))
    heap.put(place, negated(values), 0)
    heap.quiet()
    heap.get(result := negated(values * 0), place, 0)
    assert torch.equal(place, values) and torch.equal(result, values)
    with pytest.raises(ValueError, match="not symmetric"):
        heap.put(torch._neg_view(place), values, 0)
    pattern = unisono.Pattern(2)
    pattern.fill(result, 0)
    assert pattern.count_wrong(result.clone(), 0) == 0 == pattern.count_wrong(result, 0)
