//! What the driver's wrappers do differently on HIP, and what its double refuses.

use unisono_gpu::driver::{DeviceMemory, Gpu, MemoryOperation, OwnedStream, Vendor};
use unisono_testkit::Double;

use crate::bench::{A_WHILE, Bench, HostWord, assert_fails, eventually};

#[test]
fn cards_that_state_one_uuid_are_told_apart() {
    if !Double::hip("gfx942").rerun() {
        return;
    }
    let gpus = [0, 1, 2, 3].map(|ordinal| Gpu::open(ordinal).unwrap());
    assert_eq!(gpus.each_ref().map(|gpu| Gpu::find(gpu.info().uuid).unwrap()), [0, 1, 2, 3].map(Some));
    assert_eq!([0, 1, 2, 3].map(|peer| gpus[2].has_fast_link_to(peer)), [false, false, false, true]);
    assert_eq!((gpus[0].vendor(), gpus[0].info().wave), (Vendor::Hip, 64));
    gpus[3].free_memory().unwrap();
    assert_eq!(Gpu::current_ordinal().unwrap(), 0);
}

#[test]
fn an_unknown_processor_is_refused_with_the_known_ones() {
    if Double::hip("gfx906").rerun() {
        assert_fails(Gpu::open(0), "\"gfx906\", and only gfx90a, gfx942, gfx950, gfx1100 are supported");
    }
}

#[test]
fn a_process_keeps_to_one_vendor() {
    if Double::new().rerun() {
        Vendor::Cuda.open(0).unwrap();
        assert_fails(Vendor::Hip.open(0), "uses cuda GPUs, so it cannot use hip");
    }
}

#[test]
fn memory_is_dropped_and_streams_wait_while_a_stream_is_held() {
    if !Double::hip("gfx942").rerun() {
        return;
    }
    let gpu = Gpu::open(1).unwrap();
    let (stream, gate, done) = (OwnedStream::new(&gpu).unwrap(), HostWord::new(&gpu), HostWord::new(&gpu));
    let (free, memory) = (gpu.free_memory().unwrap(), DeviceMemory::allocate(&gpu, 1).unwrap());
    let operations = [
        MemoryOperation::AwaitBits { address: gate.address(), mask: 6 },
        MemoryOperation::WriteWide { address: done.address(), value: 1 << 40 },
    ];
    gpu.memory_operations(stream.handle(), &operations).unwrap();
    drop(memory);
    gate.set(1);
    std::thread::sleep(A_WHILE);
    assert!(done.get() == 0 && gpu.free_memory().unwrap() < free);
    gate.set(4);
    eventually(|| done.get() == 1 << 40 && gpu.free_memory().unwrap() == free);

    gpu.begin_capture(stream.handle()).unwrap();
    assert_fails(gpu.memory_operations(stream.handle(), &operations), "cannot capture");
}

fn reaches_a_peers_memory() -> bool {
    let (bench, peer) = (Bench::on(0), Gpu::open(1).unwrap());
    let memory = DeviceMemory::allocate(&peer, 8).unwrap();
    assert!(peer.can_reach(memory.address()) && !bench.gpu.can_reach(memory.address()));
    memory.grant(&bench.gpu).unwrap();
    assert_eq!(peer.export(memory.address(), 8).unwrap().is_some(), bench.gpu.can_reach(memory.address()));
    bench.gpu.can_reach(memory.address())
}

#[test]
fn peers_reach_fine_grained_memory() {
    if Double::hip("gfx942").rerun() {
        assert!(reaches_a_peers_memory());
    }
}

#[test]
fn peers_do_not_reach_coarse_grained_memory() {
    if Double::hip("gfx942").only_coarse_memory(true).rerun() {
        assert!(!reaches_a_peers_memory());
    }
}
