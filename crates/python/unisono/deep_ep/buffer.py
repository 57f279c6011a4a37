"""The class `Buffer`, which translates DeepEP's calls. The normal pair groups rows by rank, and the other by expert."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import UsageError
from .._native import Exchange, unique_id
from ._call import Call, Fields, addresses, current_stream, is_plain
from .utils import Config, EventHandle, EventOverlap

Hook = Callable[[], None]
Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]

FP8 = torch.float8_e4m3fn
DTYPES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in (torch.bfloat16, FP8, torch.float16, torch.float32)
}
MOST_CHOICES = 16


class Routes:
    """What a dispatch leaves for the calls that follow it."""

    def __init__(self, exchange: Exchange, fields: Fields, routes: Tensor, arrivals: Tensor) -> None:
        self.exchange, self.tensors, self.has_arrived = exchange, (routes, arrivals), True
        kept = ("by_expert", "experts", "tokens", "most_tokens", "capacity")
        self.fields = {name: fields[name] for name in kept} | addresses(routes=routes, arrivals=arrivals)
        self.tokens, self.capacity = int(fields["tokens"]), int(fields["capacity"])


class Handle(NamedTuple):
    # At [i, j], the rows that rank j gets from the ranks up to i. It is on the CPU, if the counts came there.
    rank_prefix_matrix: Tensor | None
    routes: Routes


class LowLatencyHandle(NamedTuple):
    # For each row, its token's number on its source.
    src_info: Tensor
    # For each expert and source, 32 bits of its first row above 32 of its count.
    layout_range: Tensor
    hidden: int
    top_k: int
    routes: Routes


class Buffer:
    """One rank's end of dispatch and combine. All ranks of `group`, or of the mpi4py `comm`, make it together.

    Both pairs share staging of the larger of the two sizes. `device` is by default the current GPU, or the CPU if
    there is none, and `timeout` is how many seconds a late rank is waited for. The other options change nothing.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        comm: Any = None,
        *,
        device: torch.device | str | None = None,
        timeout: float | None = None,
    ) -> None:
        if group is None and comm is None:
            raise ValueError("group and comm are both None; give one of them")
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device.type == "cpu":
            self.device = torch.device("cpu")
        elif self.device.index is None:
            self.device = torch.device(self.device.type, torch.cuda.current_device())
        self.group = comm if group is None else group
        self.rank, self.group_size = (
            (comm.Get_rank(), comm.Get_size()) if group is None else (group.rank(), group.size())
        )
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        ids = [unique_id() if self.rank == 0 else b""] * self.group_size
        if group is None:
            ids = comm.allgather(ids[0])
        else:
            dist.all_gather_object(ids, ids[0], group)
        staging = int(max(num_nvl_bytes, num_rdma_bytes))
        self._exchange = Exchange.join(ids[0], self.rank, self.group_size, str(self.device), staging, timeout)
        self._stream = None if self.device.type == "cpu" else torch.cuda.Stream(self.device, priority=-1)
        self._next_input: Tensor | None = None

    def destroy(self) -> None:
        """Waits for this rank's calls, and frees the buffer."""
        self._exchange.close()

    def synchronize(self) -> None:
        """Waits for this rank's calls, and raises the failure of any. DeepEP has no such call."""
        self._exchange.finish()

    def abort(self) -> None:
        """Ends this buffer's waits from any thread, and gives the peers an error. DeepEP has no such call."""
        self._exchange.abort()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether fp8 works, which it does on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the blocks of the normal pair's default configuration."""
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """A size in which the low-latency pair takes one round, as its hooks need."""
        return Exchange.staging_for(
            num_ranks, num_experts, MOST_CHOICES, num_max_dispatch_tokens_per_rank, 2 * hidden
        )

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """Where the normal pair runs with `async_finish`."""
        return self._stream

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Gives the tokens for each rank, `None`, the tokens for each expert, each token's ranks, and an event."""
        with Call(self.device, self._stream if async_finish else None, previous_event) as call:
            topk_idx = call.read("topk_idx", topk_idx, (None, None), torch.int64)
            tokens, top_k = topk_idx.shape
            by_rank = call.empty((self.group_size,), torch.int32)
            by_expert = call.empty((_natural("num_experts", num_experts),), torch.int32)
            mask = call.empty((tokens, self.group_size), torch.bool)
            fields = addresses(choices=topk_idx, counts=by_rank, expert_counts=by_expert, mask=mask)
            fields.update(experts=num_experts, top_k=top_k, tokens=tokens, most_tokens=tokens)
            self._submit(("layout", fields))
        return by_rank, None, by_expert, mask, call.event

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Sends each token once to each of its ranks, or as the dispatch that gave `handle` did.

        It gives the rows, their local experts and those weights, the rows for each local expert, a handle and an
        event. With `num_worst_tokens` it allocates so many rows, and does not wait for the counts.
        """
        x, scales = x if isinstance(x, tuple) else (x, None)
        with Call(self.device, self._stream if async_finish else None, previous_event) as call:
            routes = None if handle is None else self._follow(call, handle, Handle)
            x = call.read("x", x, (routes.tokens if routes else None, None), *DTYPES)
            tokens, hidden = x.shape
            fields: Fields = {"tokens": tokens, "hidden": hidden, "dtype": DTYPES[x.dtype]}
            fields["blocks"] = config.num_sms if config else self.num_sms
            if scales is not None:
                scales = call.read("the scales of x", scales, (tokens, None), torch.float32, torch.int32)
                fields["side_words"] = scales.shape[1]
            if topk_idx is not None or topk_weights is not None:
                if routes:
                    raise ValueError("topk_idx and topk_weights must be None when a handle is given")
                topk_idx = call.read("topk_idx", topk_idx, (tokens, None), torch.int64)
                topk_weights = call.read("topk_weights", topk_weights, tuple(topk_idx.shape), torch.float32)
                fields["top_k"] = topk_idx.shape[1]
            fields |= addresses(input=x, side_input=scales, choices=topk_idx, weights=topk_weights)
            calls: list[tuple[str, Fields]] = []
            counts = new = None
            if routes is None:
                layout = is_token_in_rank, num_tokens_per_expert
                calls, counts, new = self._route(call, fields, layout, expert_alignment, num_worst_tokens)
                routes = new.routes

            def like(source: Tensor | None) -> Any:
                return (
                    None if source is None else call.empty((routes.capacity, source.shape[1]), source.dtype)
                )

            rows, row_scales, choices, weights = like(x), like(scales), like(topk_idx), like(topk_weights)
            fields |= addresses(
                output=rows, side_output=row_scales, choices_output=choices, weights_output=weights
            )
            self._submit(*calls, ("dispatch" if new else "repeat", fields | routes.fields))
        return rows if scales is None else (rows, row_scales), choices, weights, counts, new, call.event

    def _route(
        self, call: Call, fields: Fields, layout: tuple[object, object], alignment: int, worst: int
    ) -> tuple[list[tuple[str, Fields]], list[int], Handle]:
        """Finds out how many rows will come. It gives the calls that must still precede the dispatch."""
        tokens, ranks = int(fields["tokens"]), self.group_size
        mask = call.read("is_token_in_rank", layout[0], (tokens, ranks), torch.bool)
        by_expert = call.read("num_tokens_per_expert", layout[1], (None,), torch.int32)
        if alignment < 1:
            raise ValueError(f"expert_alignment is {alignment}; it must be at least 1")
        experts, most_tokens = by_expert.shape[0], max(tokens, _natural("num_worst_tokens", worst))
        fields.update(by_expert=0, experts=experts, most_tokens=most_tokens, capacity=worst)
        routes = call.empty((self._exchange.handle_words(fields)[0],), torch.int64)
        fields |= addresses(mask=mask, expert_counts=by_expert, routes=routes)
        calls, counts, prefixes = [("route", fields)], [], None
        if not worst:
            # For each source: its tokens, then those for each rank, and then those for each local expert.
            table = torch.empty((ranks, 1 + ranks + experts // ranks), dtype=torch.int32, device="cpu")
            self._submit(calls.pop(), ("count", fields | addresses(output=table)))
            columns = list(zip(*table.tolist()))
            fields.update(most_tokens=max(columns[0]), capacity=sum(columns[1 + self.rank]))
            counts = [-(-sum(column) // alignment) * alignment for column in columns[1 + ranks :]]
            prefixes = table[:, 1 : 1 + ranks].cumsum(0, dtype=torch.int32)
        arrivals = call.empty((self._exchange.handle_words(fields)[1],), torch.int64)
        return calls, counts, Handle(prefixes, Routes(self._exchange, fields, routes, arrivals))

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's biases and then its rows, in the order of the ranks. It also sums the rows' weights."""
        with Call(self.device, self._stream if async_finish else None, previous_event) as call:
            routes = self._follow(call, handle, Handle)
            x = call.read("x", x, (routes.capacity, None), torch.bfloat16)
            shape, weights = (routes.tokens, x.shape[1]), None
            fields = routes.fields | {"hidden": shape[1], "dtype": "bfloat16"}
            fields["blocks"] = config.num_sms if config else self.num_sms
            if topk_weights is not None:
                topk_weights = call.read("topk_weights", topk_weights, (routes.capacity, None), torch.float32)
                weights = call.empty((routes.tokens, topk_weights.shape[1]), torch.float32)
                fields["side_words"] = weights.shape[1]
            if isinstance(bias, tuple) and len(bias) != 2:
                raise ValueError(f"bias must be one tensor or two, not {len(bias)}")
            for name, term in zip(
                ("first_bias", "second_bias"), bias if isinstance(bias, tuple) else (bias,)
            ):
                fields[name] = (
                    0 if term is None else call.read("bias", term, shape, torch.bfloat16).data_ptr()
                )
            output = call.empty(shape, torch.bfloat16)
            fields |= addresses(input=x, side_input=topk_weights, output=output, side_output=weights)
            self._submit(("combine", fields))
        return output, weights, call.event

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Does nothing: the two pairs may follow each other in any order."""

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Gives each local expert's rows, with their scales in fp8, then its count, a handle, an event and a hook.

        With `return_recv_hook` it only sends, and the hook writes the outputs.
        """
        _refuse_timing("dispatch_wait_recv_cost_stats", dispatch_wait_recv_cost_stats)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ValueError("use_ue8m0 needs round_scale")
        call, ranks, most_tokens = Call(self.device), self.group_size, num_max_dispatch_tokens_per_rank
        x = call.read("x", x, (None, None), torch.bfloat16)
        tokens, hidden = x.shape
        topk_idx = call.read("topk_idx", topk_idx, (tokens, None), torch.int64)
        dtype, top_k = FP8 if use_fp8 else torch.bfloat16, topk_idx.shape[1]
        fields: Fields = {"by_expert": 1, "experts": num_experts, "top_k": top_k, "hidden": hidden}
        fields.update(dtype=DTYPES[dtype], tokens=tokens, most_tokens=most_tokens)
        words = self._exchange.handle_words(fields)
        local, capacity, totals = (
            num_experts // ranks,
            ranks * most_tokens,
            cumulative_local_expert_recv_stats,
        )
        if totals is not None:
            call.check("cumulative_local_expert_recv_stats", totals, (local,), torch.int32)
        fields["capacity"] = capacity
        routes = Routes(self._exchange, fields, *(call.empty((size,), torch.int64) for size in words))
        rows, counts = call.empty((local, capacity, hidden), dtype), call.empty((local,), torch.int32)
        sources, ranges = call.empty((local, capacity), torch.int32), call.empty((local, ranks), torch.int64)
        fields |= routes.fields
        calls = [("route", fields | addresses(choices=topk_idx))]
        received: Rows = rows
        if use_fp8:
            scale_words, scale_dtype = (
                (hidden // 512, torch.int32) if use_ue8m0 else (hidden // 128, torch.float32)
            )
            narrow, scales = call.empty((tokens, hidden), FP8), call.empty((tokens, scale_words), scale_dtype)
            received = rows, call.empty((local, scale_words, capacity), scale_dtype).transpose(1, 2)
            quantized = addresses(input=x, output=narrow, side_output=scales)
            calls.append(("quantize", fields | quantized | {"scaling": bool(round_scale) + bool(use_ue8m0)}))
            fields |= addresses(side_input=scales, side_output=received[1]) | {"side_words": scale_words}
            x = narrow
        fields |= addresses(input=x, output=rows, counts=counts, ranges=ranges, sources=sources)

        def arrive() -> None:
            routes.has_arrived = True
            if totals is not None:
                totals.add_(counts)

        routes.has_arrived = False
        ending = self._start(call, [*calls, ("dispatch", fields)], async_finish, return_recv_hook, arrive)
        return received, counts, LowLatencyHandle(sources, ranges, hidden, top_k, routes), *ending

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sums each token's weighted rows in float32, in the order of its choices. It gives that, an event and a hook.

        The rows always travel in full, whatever `use_logfmt` says.
        """
        _refuse_timing("combine_wait_recv_cost_stats", combine_wait_recv_cost_stats)
        call = Call(self.device)
        routes = self._follow(call, handle, LowLatencyHandle)
        if zero_copy and self._next_input is None:
            raise ValueError("zero_copy needs the rows in what get_next_low_latency_combine_buffer gives")
        x = call.read(
            "x", self._next_input if zero_copy else x, (*handle.src_info.shape, handle.hidden), torch.bfloat16
        )
        topk_idx = call.read("topk_idx", topk_idx, (routes.tokens, handle.top_k), torch.int64)
        topk_weights = call.read("topk_weights", topk_weights, (routes.tokens, handle.top_k), torch.float32)
        shape = routes.tokens, handle.hidden
        out = (
            call.empty(shape, torch.bfloat16)
            if out is None
            else call.check("out", out, shape, torch.bfloat16)
        )
        if not is_plain(out):
            raise ValueError("out must be contiguous, and start at a multiple of 16 bytes")
        if max(out.data_ptr(), x.data_ptr()) < min(out.data_ptr() + out.nbytes, x.data_ptr() + x.nbytes):
            raise ValueError("out overlaps x, whose rows are still being sent while it is written")
        fields = routes.fields | addresses(input=x, output=out, choices=topk_idx, weights=topk_weights)
        fields.update(top_k=handle.top_k, hidden=handle.hidden, dtype="bfloat16")
        return out, *self._start(call, [("combine", fields)], async_finish, return_recv_hook, lambda: None)

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The rows that a combine with `zero_copy` reads. Any other tensor is read just as directly."""
        call = Call(self.device)
        self._follow(call, handle, LowLatencyHandle)
        shape = (*handle.src_info.shape, handle.hidden)
        if self._next_input is None or self._next_input.shape != shape:
            self._next_input = call.empty(shape, torch.bfloat16)
        return self._next_input

    def _submit(self, *calls: tuple[str, Fields]) -> None:
        self._exchange.submit(calls, False, current_stream(self.device))

    def _start(
        self, call: Call, calls: list[tuple[str, Fields]], has_event: bool, has_hook: bool, then: Hook
    ) -> tuple[EventOverlap, Hook | None]:
        """Makes a low-latency call, and `then` when it has received."""
        stream = current_stream(self.device)
        ticket = self._exchange.submit(calls, bool(has_hook), stream)

        def hook() -> None:
            self._exchange.receive(ticket, current_stream(self.device))
            then()
            if current_stream(self.device) != stream:
                for tensor in call.tensors:
                    tensor.record_stream(torch.cuda.current_stream(self.device))
            call.tensors.clear()

        if not has_hook:
            then()
        return EventOverlap(EventHandle() if has_event else None), hook if has_hook else None

    def _follow(self, call: Call, handle: Any, kind: type) -> Routes:
        routes: Routes | None = getattr(handle, "routes", None)
        if not isinstance(handle, kind) or routes is None or routes.exchange is not self._exchange:
            dispatch = "dispatch" if kind is Handle else "low_latency_dispatch"
            raise ValueError(f"handle must be what this buffer's {dispatch} gave")
        if not routes.has_arrived:
            raise UsageError("the dispatch that gave handle has not been received; call its hook first")
        call.tensors += routes.tensors
        return routes


def _natural(name: str, number: int) -> int:
    if number < 0:
        raise ValueError(f"{name} is {number}; it cannot be negative")
    return number


def _refuse_timing(name: str, statistics: object) -> None:
    if statistics is not None:
        raise ValueError(f"{name} must be None: waits are not timed, and a late rank draws a warning instead")
