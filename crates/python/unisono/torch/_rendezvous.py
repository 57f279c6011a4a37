"""Joins a group's ranks through its store.

A store outlives its group and a restarted job, so a fixed key could hold the id of one that is gone. Instead each rank
draws a ticket that has never been drawn, and rank 0 answers tickets until all have joined.
"""

import threading
from collections.abc import Callable

import torch.distributed as dist

from .._native import Communicator, unique_id

DRAWN, ANSWERED = "unisono/drawn", "unisono/answered"


def join(store: dist.Store, rank: int, enter: Callable[[bytes], Communicator]) -> Communicator:
    if rank == 0:
        identifier, is_over = unique_id(), threading.Event()
        answering = threading.Thread(target=_answer, args=(store, identifier, is_over), name="unisono")
        answering.start()
        try:
            communicator = enter(identifier)
        finally:
            is_over.set()
            answering.join()
    else:
        communicator = enter(bytes.fromhex(store.get(_key(store.add(DRAWN, 1))).decode()))
    # No rank may draw for a later group while rank 0 still answers for this one.
    communicator.barrier()
    return communicator


def _key(ticket: int) -> str:
    return f"unisono/id/{ticket}"


def _answer(store: dist.Store, identifier: bytes, is_over: threading.Event) -> None:
    first = answered = store.add(ANSWERED, 0)
    interval = 1e-4
    while not is_over.wait(interval):
        drawn = store.add(DRAWN, 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(_key(ticket), identifier.hex())
        answered, interval = drawn, min(interval * 1.5, 0.02)
    store.add(ANSWERED, answered - first)
    for ticket in range(first + 1, answered + 1):
        store.delete_key(_key(ticket))
