//! Many rounds of making and freeing leave the process as it was.

use std::fs;
use std::time::{Duration, Instant};

use unisono::{AbortHandle, Buffer, Collectives, Communicator, Device, InPlace, Op, Result, Stream};
use unisono_gpu::driver::Gpu;
use unisono_testkit::{Double, rerun};

use crate::config;

const ROUNDS: usize = 1000;
/// The simulator takes long over each of these, since it fills all new memory with junk.
const ROUNDS_ON_A_GPU: usize = 250;
const STRETCHES: usize = 10;
/// Pools and caches reach their size in these.
const WARM_UP: usize = 50;
/// For each round. It is less than the smallest allocation.
const HEAP_TOLERANCE: usize = 16;

#[derive(Debug)]
struct Usage {
    heap_bytes: isize,
    /// Descriptors, shared mappings, and how far the first GPU is from full, as a negative number.
    counts: [isize; 3],
}

impl Usage {
    fn now(device: Device) -> Result<Self> {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared = maps
            .lines()
            .filter(|line| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s')))
            .count();
        drop(maps);
        let on_gpu = if device == Device::Host { 0 } else { -(Gpu::open(0)?.free_memory()? as isize) };
        let counts = [fs::read_dir("/proc/self/fd").unwrap().count() as isize, shared as isize, on_gpu];
        // SAFETY: the call takes no pointer.
        let heap = unsafe { libc::mallinfo2() };
        Ok(Self { heap_bytes: (heap.uordblks + heap.hblkhd) as isize, counts })
    }
}

#[track_caller]
fn assert_flat(device: Device, mut round: impl FnMut() -> Result<()>) -> Result<()> {
    let rounds = if device == Device::Host { ROUNDS } else { ROUNDS_ON_A_GPU };
    (0..WARM_UP).try_for_each(|_| round())?;
    let (before, mut growths) = (Usage::now(device)?, [0; STRETCHES]);
    for growth in &mut growths {
        let start = Usage::now(device)?.heap_bytes;
        (0..rounds / STRETCHES).try_for_each(|_| round())?;
        *growth = Usage::now(device)?.heap_bytes - start;
    }
    growths.sort_unstable();
    // The simulator's pool of threads grows now and then, whereas a leak shows in every stretch.
    let median = growths[STRETCHES / 2] * STRETCHES as isize;
    let is_as_before = |now: &Usage| {
        let growth = if device == Device::Host { now.heap_bytes - before.heap_bytes } else { median };
        growth < (HEAP_TOLERANCE * rounds) as isize
            && now.counts.iter().zip(before.counts).all(|(&after, before)| after <= before)
    };

    // The watcher forgets ended communicators in its own time, and so does a driver with what a graph held.
    let deadline = Instant::now() + Duration::from_secs(10);
    while !is_as_before(&Usage::now(device)?) {
        assert!(
            Instant::now() < deadline,
            "{before:?} has grown to {:?}, by {growths:?}",
            Usage::now(device)?
        );
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Runs `work` on all ranks at once.
fn on_each(ranks: &[Communicator], work: impl Fn(&Communicator) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(&ranks[1]));
        work(&ranks[0]).and(other.join().unwrap())
    })
}

fn sum(rank: &Communicator) -> Result<()> {
    let (stream, mut values) =
        (Stream::new(rank.device())?, Buffer::from_slice(rank.device(), &[1u32; 100])?);
    let _window = rank.register(&values)?;
    rank.on(&stream).all_reduce(InPlace, &mut values, Op::Sum)?;
    stream.synchronize()?;
    assert_eq!(values.to_vec()?, [2; 100]);
    Ok(())
}

fn create_use_and_destroy(device: Device) -> Result<()> {
    // One handle that outlives all communicators must not remember them.
    let config = config().abort_handle(AbortHandle::new()).max_blocks(1);
    assert_flat(device, || on_each(&Communicator::all_with(&[device; 2], &config)?, sum))
}

/// Keeps the allocator's own caches, which count as memory in use, out of the measurement.
fn without_caches(command: &mut std::process::Command) {
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1");
}

fn rerun_on_a_gpu() -> bool {
    rerun(|command| {
        without_caches(command);
        Double::new().apply(command);
    })
}

#[test]
fn host_communicators() -> Result<()> {
    if rerun(without_caches) { create_use_and_destroy(Device::Host) } else { Ok(()) }
}

#[test]
fn children_of_one_parent() -> Result<()> {
    if !rerun(without_caches) {
        return Ok(());
    }
    let parents = Communicator::all_with(&[Device::Host; 2], &config())?;
    assert_flat(Device::Host, || on_each(&parents, |parent| sum(&parent.split(Some(0), 0)?.unwrap())))
}

#[test]
fn gpu_communicators() -> Result<()> {
    if rerun_on_a_gpu() { create_use_and_destroy(Device::Cuda(0)) } else { Ok(()) }
}

#[test]
fn graphs() -> Result<()> {
    if !rerun_on_a_gpu() {
        return Ok(());
    }
    let device = Device::Cuda(0);
    let ranks = Communicator::all_with(&[device; 2], &config())?;
    assert_flat(device, || {
        on_each(&ranks, |rank| {
            let (stream, mut values) = (Stream::new(device)?, Buffer::from_slice(device, &[1u32; 100])?);
            let on = rank.on(&stream);
            // So long a group does not fit in a kernel's arguments, and the graph must hold it.
            let barriers = || on.group(|group| (0..12).try_for_each(|_| group.barrier()));
            let graph = stream.capture(|| barriers().and(on.all_reduce(InPlace, &mut values, Op::Sum)))?;
            graph.launch(&stream)?;
            stream.synchronize()?;
            assert_eq!(values.to_vec()?, [2; 100]);
            Ok(())
        })
    })
}
