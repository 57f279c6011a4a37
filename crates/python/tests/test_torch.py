"""The PyTorch back end's collectives and training, on the CPU or with TEST_DEVICE=cuda."""

import tempfile
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # The optimizers import it, slowly, so that is done before the ranks are forked.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import jobs

# isort: split
import communication
import training
from job import expect_equal
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


@jobs(2, 3)
def test_the_examples_of_communication(job):
    for example in ("collectives", "bfloat16", "subgroups", "send_receive"):
        getattr(communication, example)(job)


@jobs(2, 3)
def test_ddp_and_fsdp2_reach_the_parameters_of_one_process(job):
    training.ddp(job)
    training.fsdp2(job)


@jobs(3)
def test_tensor_and_pipeline_parallel_training(job):
    training.tensor_parallel(job)
    training.pipeline_parallel(job)


@jobs(2)
def test_ddp_with_hooks(job):
    """PowerSGD's callbacks make calls of their own, and wait for them."""
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    for hook in [(None, default_hooks.fp16_compress_hook), (state, powerSGD_hook.powerSGD_hook)]:
        model = DistributedDataParallel(
            training.new_model(job), bucket_cap_mb=0.03, find_unused_parameters=True
        )
        model.register_comm_hook(*hook)
        training.train_on_rows(job, model, training.own_rows(job))
        own = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        both = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(both, own)
        expect_equal(*both)
        alone = torch.cat([parameter.flatten() for parameter in training.trained_alone(job).parameters()])
        torch.testing.assert_close(own, alone, rtol=0, atol=0.05)


@jobs(3)
def test_operators_and_types(job):
    everyones, Op = job.everyones(0, 50).abs() % 3 + 1, dist.ReduceOp
    integers, truths, pairs = everyones.long(), everyones > 2, torch.complex(everyones, -everyones)
    for inputs, op, expected in [
        (everyones * 3, Op.AVG, everyones.sum(0)),
        (everyones.half(), Op.PRODUCT, everyones.prod(0).half()),
        (everyones.double(), Op.MIN, everyones.amin(0).double()),
        (everyones, dist._make_nccl_premul_sum(0.5), everyones.sum(0) / 2),
        (everyones, dist._make_nccl_premul_sum(everyones.new_tensor([2])), everyones.sum(0) * 2),
        (integers, Op.BAND, integers[0] & integers[1] & integers[2]),
        (integers.short(), Op.BOR, (integers[0] | integers[1] | integers[2]).short()),
        (integers.byte(), Op.BXOR, (integers[0] ^ integers[1] ^ integers[2]).byte()),
        (truths, Op.SUM, truths.any(0)),
        (truths, Op.PRODUCT, truths.all(0)),
        (pairs, Op.SUM, pairs.sum(0)),
    ]:
        result = inputs[job.rank].clone()
        dist.all_reduce(result, op)
        expect_equal(result, expected)

    for dtype in (torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.uint16):
        result = integers[job.rank].short().clone().view(dtype)
        dist.broadcast(result, 1)
        expect_equal(result.view(torch.int16), integers[1].short())

    rows = [
        torch.eye(4, device=job.device)[: rank + 1].flip(0).repeat(12, 1)[:12] * rank for rank in range(3)
    ]
    for sparse_dimensions in (1, 2):
        result = rows[job.rank].to_sparse(sparse_dimensions)
        dist.all_reduce(result)
        expect_equal(result.to_dense(), sum(rows))


@jobs(3)
def test_any_layout_blocking_or_not(job):
    everyones = job.everyones(1, 3, 4)

    def strided(values):
        return torch.stack([values, values], -1)[..., 0]

    for is_async in (False, True):

        def call(function, *arguments, is_async=is_async, **options):
            if work := function(*arguments, async_op=is_async, **options):
                work.wait()

        own, total = strided(everyones[job.rank]), everyones.sum(0)
        with torch.inference_mode():
            inferred = strided(own)
        for result in (strided(own), own.t().contiguous().t(), torch.nn.Parameter(strided(own)), inferred):
            call(dist.all_reduce, result)
            expect_equal(result, total)
        result = strided(own)
        call(dist.broadcast, result, 2)
        expect_equal(result, everyones[2])
        call(dist.all_gather, list(result), own[1])
        expect_equal(result, everyones[:, 1])
        call(dist.all_to_all, list(result), list(own))
        expect_equal(result, everyones[:, job.rank])
        call(dist.all_to_all_single, result, result)
        expect_equal(result, own)
        call(dist.reduce_scatter, result[0], list(own))
        expect_equal(result[0], total[job.rank])
        call(dist.scatter, result[0], list(own) if job.rank == 1 else None, 1)
        whole = strided(torch.zeros_like(own))
        call(dist.gather, result[0], list(whole) if job.rank == 1 else None, 1)
        expect_equal(whole, own * (job.rank == 1))
        options = dist.GatherOptions()
        options.rootRank, options.asyncOp = 2, is_async
        dist.group.WORLD.gather_single(whole, own[0], options).wait()
        expect_equal(whole, everyones[:, 0] if job.rank == 2 else own * (job.rank == 1))


@jobs(2)
def test_negated_and_conjugated_views_count_with_their_values(job):
    real, peer = job.everyones(5, 2, 3), 1 - job.rank
    for everyones, flip in [(real, torch._neg_view), (torch.complex(real, real + 1), torch.conj)]:
        for layout in (torch.clone, lambda values: torch.stack([values, values], -1)[..., 0]):

            def view(values, flip=flip, layout=layout):
                """Rank 0 alone has views, so that two mistakes cannot cancel."""
                return flip(layout(flip(values).clone())) if job.rank == 0 else values.clone()

            # The functions of torch.distributed refuse some conjugated views before a back end sees them.
            world, own, total = dist.group.WORLD, everyones[job.rank], everyones.sum(0)
            result, options = view(own), dist.BroadcastOptions()
            world.allreduce([result]).wait()
            expect_equal(result, total)
            for options.rootRank in (0, 1):
                result = view(own)
                world.broadcast([result], options).wait()
                expect_equal(result, everyones[options.rootRank])
            world.allgather([list(result)], [view(own[0])]).wait()
            expect_equal(result, everyones[:, 0])
            world._allgather_base(result, view(own[1])).wait()
            expect_equal(result, everyones[:, 1])
            world._reduce_scatter_base(result[0], view(own)).wait()
            world.reduce_scatter([result[1]], [list(view(own))]).wait()
            expect_equal(result, total[job.rank].expand(2, 3))
            world.alltoall_base(result, view(own), [], []).wait()
            expect_equal(result, everyones[:, job.rank])
            world.alltoall(list(result), list(view(2 * own))).wait()
            expect_equal(result, 2 * everyones[:, job.rank])
            for sender in (0, 1):
                result = view(own)
                (world.send if job.rank == sender else world.recv)([result], peer, 0).wait()
                expect_equal(result, everyones[sender])


@jobs(3)
def test_parts_of_different_lengths(job):
    everyones, lengths = job.everyones(2, 5, 2), [2, 0, 3]
    result = torch.zeros_like(everyones[0])
    own = everyones[job.rank].split(lengths)
    dist.all_gather(list(result.split(lengths)), own[job.rank])
    expect_equal(result, torch.cat([everyones[0, :2], everyones[2, 2:]]))
    part = torch.zeros_like(own[job.rank])
    dist.reduce_scatter(part, list(own))
    expect_equal(part, everyones.sum(0).split(lengths)[job.rank])
    result = result.new_zeros(3 * len(part), 2)
    dist.all_to_all_single(result, everyones[job.rank], None, lengths)
    expect_equal(result, everyones.split(lengths, 1)[job.rank].flatten(0, 1))


@jobs(2)
def test_coalesced_and_functional_calls(job):
    everyones, world = job.everyones(3, 2, 4), dist.group.WORLD
    own, total = everyones[job.rank], everyones.sum(0)
    results = own.clone()
    with dist._coalescing_manager(device=job.device, async_ops=True) as manager:
        for result in results:
            dist.all_reduce(result)
    manager.wait()
    expect_equal(results, total)
    dist.all_reduce_coalesced(list(results), async_op=True).wait()
    expect_equal(results, 2 * total)
    gathered = torch.zeros_like(everyones)
    dist.all_gather_coalesced([list(parts) for parts in gathered], list(own))
    expect_equal(gathered, everyones)

    expect_equal(functional.all_gather_tensor(own, 0, world) + 0, everyones.flatten(0, 1))
    expect_equal(functional.reduce_scatter_tensor(own, "sum", 0, world)[0] + 0, total[job.rank])
    expect_equal(functional.all_to_all_single(own, None, None, world) + 0, everyones[:, job.rank])
    wrapped = functional.all_reduce(own, "sum", world)
    dist.all_reduce(wrapped)
    expect_equal(wrapped + 0, 2 * total)


@jobs(3)
def test_objects(job):
    objects, gathered, one = (
        [{"rank": rank, "text": "é" * 100 * rank} for rank in range(3)],
        [None] * 3,
        [None],
    )
    dist.all_gather_object(gathered, objects[job.rank])
    assert gathered == objects
    dist.scatter_object_list(one, objects[::-1] if job.rank == 1 else None, 1)
    dist.gather_object(one[0], gathered if job.rank == 2 else None, 2)
    dist.broadcast_object_list(gathered, 2)
    assert gathered == objects[::-1]
    if job.rank == 0:
        dist.send_object_list(objects, 2)
    elif job.rank == 2:
        assert (dist.recv_object_list(gathered, 0), gathered) == (0, objects)


@jobs(4)
def test_a_mesh_of_two_dimensions_and_a_checkpoint(job):
    mesh, whole = init_device_mesh(job.device.type, (2, 2)), job.integers(4, 6, 10)
    assert dist.get_backend(mesh.get_group(1)) == "unisono"
    tensor = distribute_tensor(whole.clone(), mesh, [Shard(0), Shard(1)])
    expect_equal((tensor @ tensor.t()).full_tensor(), whole @ whole.t())
    expect_equal(tensor.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)

    directory, loaded = [tempfile.TemporaryDirectory() if job.rank == 0 else None], torch.zeros_like(tensor)
    names = [directory[0] and directory[0].name]
    dist.broadcast_object_list(names)
    checkpoint.save({"tensor": tensor}, checkpoint_id=names[0])
    checkpoint.load({"tensor": loaded}, checkpoint_id=names[0])
    expect_equal(loaded.full_tensor(), whole)


@jobs(2)
def test_futures(job):
    own = torch.ones(1000, device=job.device)
    work = dist.all_reduce(own, async_op=True)
    expect_equal(
        work.get_future().then(lambda future: future.value()[0] * 5).wait(), torch.full_like(own, 10)
    )
    assert work.wait(timedelta(seconds=200)) and work.is_completed() and work.result()[0] is own
    dist.barrier(async_op=True).wait()


@jobs(2)
def test_bad_arguments_leave_the_group_usable(job):
    own = torch.ones(4, device=job.device)
    for kind, message, call in [
        (ValueError, "the output list has 1 tensors for 2 ranks", lambda: dist.all_gather([own], own)),
        (ValueError, "of the output list has 3 ", lambda: dist.all_gather([own[:3], own[:3]], own)),
        (ValueError, "the output is too short", lambda: dist.all_gather_into_tensor(own.clone(), own)),
        (
            ValueError,
            "the input is too long",
            lambda: dist.all_to_all_single(own.clone(), own, [2, 2], [1, 2]),
        ),
        (TypeError, "the operator and", lambda: dist.all_reduce(own, dist.ReduceOp.BAND)),
        (ValueError, "root 2 is out of range", lambda: dist.broadcast(own, 2)),
        (ValueError, "peer 2 is out of range", lambda: dist.send(own, 2)),
    ]:
        with pytest.raises(kind, match=message):
            call()
    dist.all_reduce(own)
    expect_equal(own, torch.full_like(own, 2))
