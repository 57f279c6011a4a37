//! Finding devices, and keeping their contexts, streams and events apart.

use unisono_gpu::driver::{Event, Gpu, MemoryOperation, OwnedStream};
use unisono_testkit::{Double, Machine, rerun};

use crate::bench::{A_WHILE, Bench, HostWord, assert_fails, grid};
use crate::raw;

#[test]
fn four_cards_form_two_linked_pairs() {
    if !Double::new().rerun() {
        return;
    }
    assert_eq!(Gpu::count().unwrap(), 4);
    let gpus = [0, 1, 2, 3].map(|ordinal| Gpu::open(ordinal).unwrap());
    let info = gpus[0].info();
    assert_eq!((info.architecture, info.multiprocessors, info.wave, info.max_block), (90.into(), 8, 32, 512));
    assert_eq!((info.under_mps, info.l2_bytes, info.driver_version), (false, 4 << 20, 13000));
    assert_eq!(
        gpus.each_ref().map(|peer| gpus[2].can_access(peer.ordinal()).unwrap()),
        [false, false, true, true]
    );
    assert_eq!(
        gpus.each_ref().map(|peer| gpus[2].has_fast_link_to(peer.ordinal())),
        [false, false, false, true]
    );
    assert_eq!(Gpu::find(gpus[3].info().uuid).unwrap(), Some(3));
    assert_eq!(Gpu::find([0; 16]).unwrap(), None);
    assert_fails(gpus[0].enable_access(&gpus[2]), "cuCtxEnablePeerAccess failed with CUDA_ERROR_PEER_ACCESS");
    assert_fails(Gpu::open(4), "there is no GPU 4");
}

#[test]
fn visible_devices_are_renumbered() {
    if !rerun(|command| Double::new().mps(true).apply(command.env("CUDA_VISIBLE_DEVICES", "2,1,9,0"))) {
        return;
    }
    assert_eq!(Gpu::count().unwrap(), 2);
    let [first, second] = [0, 1].map(|ordinal| Gpu::open(ordinal).unwrap());
    assert!(first.info().under_mps && !first.can_access(second.ordinal()).unwrap());
}

#[test]
fn a_driver_without_cards_counts_none() {
    if Double::new().devices(0).rerun() {
        assert_eq!(Gpu::count().unwrap(), 0);
        assert_fails(Gpu::open(0), "0 are visible");
    }
}

#[test]
fn calls_need_a_context_and_wrappers_restore_the_callers() {
    if !Double::new().rerun() {
        return;
    }
    let bench = Bench::on(1);
    assert_eq!(raw::call("cuStreamSynchronize", [bench.stream.raw() as u64]), raw::INVALID_CONTEXT);
    let _entered = Gpu::open(3).unwrap().enter().unwrap();
    assert_ne!(raw::call("cuStreamSynchronize", [bench.stream.raw() as u64]), 0);
    bench.finish().unwrap();
    assert_eq!(Gpu::current_ordinal().unwrap(), 3);
}

#[test]
fn another_devices_stream_event_or_kernel_is_refused() {
    if !Double::new().rerun() {
        return;
    }
    let (here, there) = (Bench::on(0), Bench::on(1));
    let event = Event::new(&here.gpu).unwrap();
    assert_fails(here.launch(here.kernel("add"), there.stream, grid(1, 1), [0; 3]), "INVALID_HANDLE");
    assert_fails(here.launch(there.kernel("add"), here.stream, grid(1, 1), [0; 3]), "INVALID_HANDLE");
    assert_fails(event.record(there.stream), "INVALID_HANDLE");
}

#[test]
fn streams_wait_for_words_and_events() {
    if !Double::new().rerun() {
        return;
    }
    let Bench { gpu, stream, .. } = &Bench::on(0);
    let (other, event) = (OwnedStream::new(gpu).unwrap(), Event::new(gpu).unwrap());
    let (gate, result) = (HostWord::new(gpu), HostWord::new(gpu));
    gate.set(1);
    gpu.memory_operations(*stream, &[MemoryOperation::AwaitBits { address: gate.address(), mask: 6 }])
        .unwrap();
    event.record(*stream).unwrap();
    event.hold(other.handle()).unwrap();
    let writes: Vec<_> =
        (1..=600).map(|value| MemoryOperation::Write { address: result.address(), value }).collect();
    gpu.memory_operations(other.handle(), &writes).unwrap();
    std::thread::sleep(A_WHILE);
    assert!(result.get() == 0 && !event.is_done().unwrap() && !gpu.is_idle(other.handle()).unwrap());
    gate.set(4);
    event.synchronize().unwrap();
    gpu.synchronize(other.handle()).unwrap();
    assert!(result.get() == 600 && event.is_done().unwrap() && gpu.is_idle(*stream).unwrap());
}

#[test]
fn a_network_writes_to_a_card_only_where_nccl_needs_no_flush() {
    let cards =
        [(Machine::Nvswitch, "90", true), (Machine::Nvswitch, "80", false), (Machine::Nvl72, "100", false)];
    for (machine, architecture, may) in cards {
        let settings = [("SIMULATED_ARCHITECTURE", architecture), ("MAY", &may.to_string())];
        if rerun(|command| Double::new().machine(machine).apply(command.envs(settings))) {
            let found = Gpu::open(0).unwrap().info().orders_network_writes;
            return assert_eq!(found.to_string(), std::env::var("MAY").unwrap());
        }
    }
}
