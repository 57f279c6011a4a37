//! The safe interface on the simulated GPUs.

use unisono::Device::Cuda;
use unisono::ErrorKind::{Aborted, InvalidArgument, InvalidUsage, Remote};
use unisono::raw::{self, Call};
use unisono::{
    Buffer, Collective, Collectives, Communicator, DType, Device, ErrorKind, InPlace, Op, Operator, Result,
    Stream,
};
use unisono_gpu::driver::{Gpu, Reservation};
use unisono_testkit::Double;

use crate::allocation::check_repeated_calls;
use crate::collectives::{check_every_collective, check_groups};
use crate::processes::{assert_succeeded, launch};
use crate::{assert_fails, config, on_devices};

const PAIR: [Device; 2] = [Cuda(0), Cuda(1)];

struct Rank {
    communicator: Communicator,
    stream: Stream,
    values: Buffer<u32>,
}

impl Rank {
    fn pair() -> Result<Vec<Self>> {
        let equip = |communicator: Communicator| {
            let device = communicator.device();
            Ok(Self {
                communicator,
                stream: Stream::new(device)?,
                values: Buffer::from_slice(device, &[1; 100])?,
            })
        };
        Communicator::all_with(&PAIR, &config())?.into_iter().map(equip).collect()
    }

    fn sum(&mut self) -> Result<()> {
        self.communicator.on(&self.stream).all_reduce(InPlace, &mut self.values, Op::Sum)
    }

    fn result(&self) -> Result<Vec<u32>> {
        self.stream.synchronize()?;
        self.values.to_vec()
    }
}

#[test]
fn every_call() {
    if Double::new().rerun() {
        for devices in [&[Cuda(2)][..], &PAIR, &[Cuda(0); 3]] {
            on_devices(devices, |communicator| {
                check_every_collective(&communicator, 101)?;
                check_groups(&communicator)
            });
        }
    }
}

/// Long enough that waves draw their tiles, at each offset within a cache line.
#[test]
fn long_calls_on_peers_buffers() {
    const COUNT: usize = 100_003;
    if !Double::new().rerun() {
        return;
    }
    on_devices(&[Cuda(0); 2], |communicator| {
        let (device, stream) = (communicator.device(), Stream::new(communicator.device())?);
        let of_rank = |rank: usize| (0..2 * COUNT as u32).map(move |index| index * (1 + 2 * rank as u32));
        let input = Buffer::from_slice(device, &of_rank(communicator.rank()).collect::<Vec<_>>())?;
        let mut output = Buffer::<u32>::zeroed(device, 2 * COUNT + 32)?;
        for offset in [0, 1, 4, 31] {
            let (on, part) = (communicator.on(&stream), offset..offset + COUNT);
            output.write(0, &vec![0; 2 * COUNT + 32])?;
            on.all_reduce(input.slice(part.clone())?, output.slice_mut(part.clone())?, Op::Sum)?;
            stream.synchronize()?;
            let sums =
                (0..2 * COUNT + 32).map(|index| if part.contains(&index) { 4 * index as u32 } else { 0 });
            assert!(output.to_vec()?.into_iter().eq(sums), "all-reduce at {offset}");

            let all = offset..offset + 2 * COUNT;
            on.all_gather(input.slice(part)?, output.slice_mut(all.clone())?)?;
            stream.synchronize()?;
            let parts = (0..2).flat_map(|rank| of_rank(rank).skip(offset).take(COUNT));
            assert!(output.to_vec()?[all].iter().copied().eq(parts), "all-gather at {offset}");
        }
        Ok(())
    });
}

#[test]
fn repeated_calls_allocate_nothing() {
    if Double::new().rerun() {
        on_devices(&PAIR, |communicator| check_repeated_calls(&communicator));
    }
}

#[test]
fn a_group_of_64_small_calls_is_one_launch() {
    if !Double::new().rerun() {
        return;
    }
    // SAFETY: the double is loaded, and has this function, which takes nothing.
    let launches = || unsafe {
        let double = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        let count = libc::dlsym(double, c"simulatedLaunchCount".as_ptr());
        std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> u64>(count)()
    };
    let mut ranks = Rank::pair().unwrap();
    let before = launches();
    for Rank { communicator, stream, values } in &mut ranks {
        let group = communicator.on(stream).group(|group| {
            let mut rest = values.slice_mut(..)?;
            for _ in 0..64 {
                let (first, others) = rest.split_at(1)?;
                group.all_reduce(InPlace, first, Op::Sum)?;
                rest = others;
            }
            Ok(())
        });
        group.unwrap();
    }
    for rank in &ranks {
        assert_eq!(rank.result().unwrap(), [&[2; 64][..], &[1; 36]].concat());
    }
    assert_eq!(launches() - before, 2, "one for each rank");
}

#[test]
fn replays_mix_with_eager_calls_and_read_the_scalar_anew() {
    if !Double::new().rerun() {
        return;
    }
    on_devices(&PAIR, |communicator| {
        let (device, stream) = (communicator.device(), Stream::new(communicator.device())?);
        let (mut values, mut scalar) =
            (Buffer::from_slice(device, &[1u32; 100])?, Buffer::zeroed(device, 1)?);
        let on = communicator.on(&stream);
        let graph = stream
            .capture(|| on.all_reduce(InPlace, &mut values, Operator::PreMulSumAt(scalar.slice(..)?)))?;
        for factor in [3, 5] {
            scalar.write(0, &[factor])?;
            graph.launch(&stream)?;
            assert_fails(scalar.write(0, &[0]), InvalidUsage, "synchronise");
            on.all_reduce(InPlace, &mut values, Op::Sum)?;
            stream.synchronize()?;
        }
        drop((communicator, scalar));
        graph.launch(&stream)?;
        drop(graph);
        stream.synchronize()?;
        assert_eq!(values.to_vec()?, [(6 * 2) * (10 * 2) * 10; 100]);
        Ok(())
    });
}

#[test]
fn a_pending_call_keeps_what_it_uses_even_if_its_stream_is_forgotten() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let mut ranks = Rank::pair()?;
    let mut first = ranks.remove(0);
    first.sum()?;
    assert_fails(first.values.to_vec(), InvalidUsage, "synchronise");
    drop((first.values, first.communicator));
    std::mem::forget(first.stream);
    ranks[0].sum()?;
    assert_eq!(ranks[0].result()?, [2; 100]);
    Ok(())
}

#[test]
fn a_synchronised_stream_lets_go() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let (communicator, stream) = (Communicator::from_env(Cuda(0))?, Stream::new(Cuda(0))?);
    let free = || unisono_gpu::driver::Gpu::open(0)?.free_memory();
    let mut values = Buffer::<f32>::zeroed(Cuda(0), 100)?;
    communicator.on(&stream).all_reduce(InPlace, &mut values, Operator::PreMulSum(2.0))?;
    let before = free()?;
    drop(values);
    assert_eq!(free()?, before);
    stream.synchronize()?;
    assert!(free()? > before);
    Ok(())
}

#[test]
fn an_abort_drains_the_stream_which_reports_it() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let mut ranks = Rank::pair()?;
    ranks[0].sum()?;
    let handle = ranks[0].communicator.abort_handle();
    std::thread::spawn(move || handle.abort());
    assert_fails(ranks[0].stream.synchronize(), Aborted, "aborted");
    ranks[0].values.write(0, &[7])?;
    assert_fails(ranks[1].communicator.split(None, 0), Remote, "rank 0");

    ranks[1].communicator = ranks[1].communicator.shrink(&[0])?;
    ranks[1].sum()?;
    assert_eq!(ranks[1].result()?, [1; 100]);
    Ok(())
}

#[test]
fn a_failed_call_keeps_its_buffers_until_every_thread_rank_has_gone() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let mut ranks = Rank::pair()?;
    let (gpu, address) = (unisono_gpu::driver::Gpu::open(0)?, ranks[0].values.address());
    ranks[0].sum()?;
    ranks[0].communicator.abort_handle().abort();
    ranks.remove(0);
    assert!(gpu.can_reach(address));
    drop(ranks);
    assert!(!gpu.can_reach(address));
    Ok(())
}

#[test]
fn a_stream_reports_ranks_that_disagree() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let mut ranks = Rank::pair()?;
    ranks[0].sum()?;
    let Rank { communicator, stream, values } = &mut ranks[1];
    communicator.on(stream).all_reduce(InPlace, values, Op::Max)?;
    ranks.iter().for_each(|rank| _ = assert_fails(rank.result(), InvalidUsage, "max"));
    Ok(())
}

#[test]
fn bad_input_leaves_everything_usable() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let mut ranks = Rank::pair()?;
    let [Rank { communicator, stream, values }, other] = &mut ranks[..] else { unreachable!() };
    let (on, mut on_host) = (communicator.on(stream), [0u32; 100]);
    assert_fails(communicator.barrier(), InvalidUsage, "need a stream");
    assert_fails(communicator.on(&other.stream).barrier(), InvalidArgument, "stream is on cuda:1");
    assert_fails(on.all_reduce(&*values, &mut on_host, Op::Sum), InvalidArgument, "output is on host");
    assert_fails(on.send(&other.values, 1), InvalidArgument, "input is on cuda:1");
    assert_fails(on.send(&*values, 2), InvalidArgument, "peer 2");
    assert_fails(communicator.register(&other.values), InvalidArgument, "buffer is on cuda:1");
    assert_eq!(values.to_vec()?, [1; 100]);

    let unlinked = Buffer::<u32>::zeroed(Cuda(3), 1)?;
    for (at, cause) in
        [(on_host.as_mut_ptr().cast(), "can reach"), (unlinked.address() as *mut u8, "on cuda:3")]
    {
        let call = Call::collective(Collective::AllReduce, at, at, 1, DType::U32);
        assert_fails(raw::check(communicator, &call), InvalidArgument, cause);
    }

    assert_fails(stream.capture(|| on.barrier().and(stream.synchronize())), InvalidUsage, "being captured");
    assert_fails(stream.capture(|| stream.capture(|| Ok(())).map(drop)), InvalidUsage, "already");
    assert_fails(
        stream.capture(|| on.barrier())?.launch(&other.stream),
        InvalidArgument,
        "graph is for cuda:0",
    );
    ranks.iter_mut().try_for_each(Rank::sum)?;
    assert_eq!([ranks[0].result()?, ranks[1].result()?], [[2; 100]; 2]);
    Ok(())
}

#[test]
fn devices_are_counted_and_must_be_of_one_kind() {
    if Double::new().devices(2).rerun() {
        assert_eq!([0, 1, 2].map(Device::auto), [Cuda(0), Cuda(1), Cuda(0)]);
        assert_fails(Communicator::all(&[Cuda(0), Cuda(2)]), ErrorKind::Device, "no GPU 2");
        assert_fails(Communicator::all(&[Cuda(0), Device::Host]), InvalidUsage, "kind of device");
    }
}

#[test]
fn without_a_card_the_host_is_chosen() {
    if Double::new().devices(0).rerun() {
        assert_eq!((Device::auto(0), raw::current_device().unwrap()), (Device::Host, Device::Host));
    }
}

#[test]
fn processes_register_split_and_replay() -> Result<()> {
    if let Some(ends) = launch(2, |_, command| Double::new().apply(command)) {
        assert_succeeded(&ends);
        return Ok(());
    }
    let device = Device::auto(unisono::local_rank()?);
    let communicator = Communicator::from_env_with(device, &config())?.split(Some(0), 0)?.unwrap();
    let (stream, mut values) = (Stream::new(device)?, Buffer::from_slice(device, &vec![1u32; 1 << 18])?);
    let window = communicator.register(&values)?;
    let graph = stream.capture(|| communicator.on(&stream).all_reduce(InPlace, &mut values, Op::Sum))?;
    graph.launch(&stream)?;
    stream.synchronize()?;
    // A registration is when peers unmap windows that have ended, and the graph still needs this one.
    drop(window);
    let _other = communicator.register(&Buffer::<u8>::zeroed(device, 1)?)?;
    graph.launch(&stream)?;
    stream.synchronize()?;
    assert!(values.to_vec()?.iter().all(|&sum| sum == 4));
    Ok(())
}

#[test]
fn replays_and_eager_calls_keep_their_order_across_streams() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let mut ranks = Rank::pair()?;
    let [early, late] = &mut ranks[..] else { unreachable!() };
    let [second, third] = [Stream::new(PAIR[0])?, Stream::new(PAIR[0])?];
    let gpu = unisono_gpu::driver::Gpu::open(0)?;
    let calls = |rank: &mut Rank, stream: &Stream, ops: &[Op]| {
        ops.iter().try_for_each(|&op| rank.communicator.on(stream).all_reduce(InPlace, &mut rank.values, op))
    };
    // Nothing can end before the late rank comes, so only the order keeps the three streams' kernels apart.
    let graph = second.capture(|| calls(early, &second, &[Op::Product, Op::Sum]))?;
    early.sum()?;
    graph.launch(&second)?;
    calls(early, &third, &[Op::Max, Op::Product])?;
    graph.launch(&second)?;
    let stream = Stream::new(PAIR[1])?;
    calls(late, &stream, &[Op::Sum, Op::Product, Op::Sum, Op::Max, Op::Product])?;
    third.synchronize()?;

    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(200));
            calls(late, &stream, &[Op::Product, Op::Sum]).unwrap();
        });
        early.communicator.finish().unwrap();
        // SAFETY: the stream is alive.
        let replayed = unsafe { unisono_gpu::driver::Stream::from_raw(second.raw().as_ptr()) };
        assert!(gpu.is_idle(replayed).unwrap());
    });
    second.synchronize()?;
    assert_eq!(early.result()?, [2 * 64 * 64; 100]);
    Ok(())
}

#[test]
fn a_full_card_is_named_on_every_rank() -> Result<()> {
    if !Double::new().mebibytes(64).rerun() {
        return Ok(());
    }
    let (id, hog) = (unisono::UniqueId::new()?, Buffer::<u8>::zeroed(PAIR[1], 62 << 20)?);
    let join = |rank: usize| Communicator::join_with(&id, rank, 2, PAIR[rank], &config());
    std::thread::scope(|scope| {
        let other = scope.spawn(|| join(0));
        assert_fails(join(1), ErrorKind::Device, "out of memory");
        assert_eq!(assert_fails(other.join().unwrap(), Remote, "out of memory").rank(), Some(1));
    });
    drop(hog);
    Rank::pair().map(drop)
}

#[test]
fn a_rank_that_has_failed_gives_its_peers_no_more_data() -> Result<()> {
    if !Double::new().rerun() {
        return Ok(());
    }
    let mut ranks = Rank::pair()?;
    let [sender, receiver] = &mut ranks[..] else { unreachable!() };
    // Only the receiver's kernel can see the mistake, and the sums that follow would pass on what it has left.
    receiver.communicator.on(&receiver.stream).receive(&mut receiver.values, 0)?;
    receiver.sum()?;
    let Rank { communicator, stream, values } = sender;
    let graph = stream.capture(|| {
        communicator.on(stream).send(values.slice(..50)?, 1)?;
        communicator.on(stream).all_reduce(InPlace, &mut *values, Op::Sum)
    })?;
    graph.launch(stream)?;
    assert_fails(stream.synchronize(), InvalidUsage, "200 bytes");
    assert_eq!(values.to_vec()?, [1; 100]);
    Ok(())
}

/// So is memory that `cudaMallocAsync` gives during a capture.
#[test]
fn only_a_graph_takes_memory_that_is_not_backed_yet() -> Result<()> {
    if !unisono_testkit::rerun(|command| Double::new().apply(command.env("SIMULATED_GRAPH_MEMORY", "1"))) {
        return Ok(());
    }
    let (ranks, gpu) = (Communicator::all_with(&[Cuda(0)], &config())?, Gpu::open(0)?);
    let (stream, page) = (Stream::new(Cuda(0))?, gpu.page_bytes()?);
    let (mut later, ordinary) = (Reservation::new(&gpu, page)?, [0u32; 100]);
    let (input, output) = (Buffer::from_slice(Cuda(0), &[7u32; 100])?, Buffer::<u32>::zeroed(Cuda(0), 100)?);
    let copy = |from: u64, to: u64| {
        let call = Call::collective(Collective::AllGather, from as *const u8, to as *mut u8, 100, DType::U32);
        // SAFETY: the memory of the calls that are accepted outlives the graph's run.
        raw::check(&ranks[0], &call)
            .and_then(|()| unsafe { raw::submit(&ranks[0], &[call], &[stream.raw()]) })
    };
    assert_fails(copy(input.address(), later.address()), InvalidArgument, "can reach");
    let graph = stream.capture(|| {
        assert_fails(copy(ordinary.as_ptr() as u64, output.address()), InvalidArgument, "can reach");
        copy(input.address(), later.address())?;
        copy(later.address(), output.address())
    })?;
    later.create(0, page)?;
    graph.launch(&stream)?;
    stream.synchronize()?;
    assert_eq!(output.to_vec()?, [7; 100]);
    Ok(())
}

#[test]
fn the_gpus_of_grace_work_on_ordinary_memory() -> Result<()> {
    if !Double::new().machine(unisono_testkit::Machine::Nvl72).rerun() {
        return Ok(());
    }
    let (ranks, mut values) = (Rank::pair()?, [[1u32; 100], [2; 100]]);
    for (rank, values) in ranks.iter().zip(&mut values) {
        let at = values.as_mut_ptr().cast();
        let call = Call::collective(Collective::AllReduce, at, at, 100, DType::U32);
        // SAFETY: the values are left alone until the streams have been waited for.
        unsafe { raw::submit(&rank.communicator, &[call], &[rank.stream.raw()]) }?;
    }
    ranks.iter().try_for_each(|rank| rank.stream.synchronize())?;
    assert_eq!(values, [[3; 100]; 2]);
    Ok(())
}
