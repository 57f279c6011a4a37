//! Graphs replay what was captured, and the rules of capture are enforced.

use std::sync::Arc;
use std::thread;

use unisono_gpu::driver::{DeviceMemory, Event, MemoryOperation, OwnedStream, PinnedMemory, Stream};
use unisono_testkit::Double;

use crate::bench::{A_WHILE, Bench, HostWord, assert_fails, eventually, grid};
use crate::raw;

#[test]
fn forked_branches_run_together_at_each_replay() {
    if !Double::new().rerun() {
        return;
    }
    let bench = Bench::on(0);
    let (gpu, origin, kernel) = (&bench.gpu, bench.stream, bench.kernel("take_turns"));
    let (branch, event) = (OwnedStream::new(gpu).unwrap(), Event::new(gpu).unwrap());
    let (data, flag) = (bench.zeros(128), bench.zeros(1));
    assert!(gpu.capture(origin).unwrap().is_none());
    gpu.begin_capture(origin).unwrap();
    gpu.fill(origin, flag.address(), 0, 8).unwrap();
    event.record(origin).and_then(|()| event.hold(branch.handle())).unwrap();
    assert_eq!(gpu.capture(branch.handle()).unwrap().unwrap().id, gpu.capture(origin).unwrap().unwrap().id);
    for (rank, stream) in [(0, origin), (1, branch.handle())] {
        bench.launch(kernel, stream, grid(1, 128), [data.address(), flag.address(), rank]).unwrap();
    }
    event.record(branch.handle()).and_then(|()| event.hold(origin)).unwrap();
    let graph = gpu.end_capture(origin).unwrap();
    assert_eq!(bench.read(data.address()), [0]);
    for stream in [origin, branch.handle(), origin] {
        graph.launch(stream).unwrap();
    }
    assert_eq!(bench.read(data.address()), [300; 128]);
}

#[test]
fn external_events_and_kept_resources_follow_the_replay() {
    if !Double::new().rerun() {
        return;
    }
    let bench = Bench::on(0);
    let (gpu, stream) = (&bench.gpu, bench.stream);
    let [before, after] = [(); 2].map(|()| Event::new(gpu).unwrap());
    let (outside, gate, result) = (OwnedStream::new(gpu).unwrap(), HostWord::new(gpu), HostWord::new(gpu));
    let resource = Arc::new(());
    assert_fails(before.hold_external(stream), "ILLEGAL_STATE");
    gpu.begin_capture(stream).unwrap();
    gpu.keep_alive(&gpu.capture(stream).unwrap().unwrap(), Box::new(resource.clone())).unwrap();
    before.hold_external(stream).unwrap();
    gpu.memory_operations(stream, &[MemoryOperation::Write { address: result.address(), value: 1 }]).unwrap();
    after.record_external(stream).unwrap();
    let graph = gpu.end_capture(stream).unwrap();

    let wait = MemoryOperation::AwaitBits { address: gate.address(), mask: 1 };
    gpu.memory_operations(outside.handle(), &[wait]).and_then(|()| before.record(outside.handle())).unwrap();
    graph.launch(stream).unwrap();
    drop(graph);
    thread::sleep(A_WHILE);
    assert_eq!((result.get(), after.is_done().unwrap(), Arc::strong_count(&resource)), (0, false, 2));
    gate.set(1);
    after.synchronize().unwrap();
    assert_eq!(result.get(), 1);
    eventually(|| Arc::strong_count(&resource) == 1);
}

#[test]
fn wrappers_spare_a_global_capture_that_a_plain_call_invalidates() {
    if !Double::new().rerun() {
        return;
    }
    let bench = Bench::on(0);
    let (gpu, _entered) = (&bench.gpu, bench.gpu.enter().unwrap());
    assert_eq!(raw::call("cuStreamBeginCapture_v2", [bench.stream.raw() as u64, 0]), 0);
    let use_wrappers = || {
        let (other, event) = (Bench::on(0), Event::new(gpu).unwrap());
        let memory = DeviceMemory::allocate(gpu, 8).unwrap();
        let (export, descriptor) = gpu.export(memory.address(), 8).unwrap().unwrap();
        drop((
            gpu.import(&export, descriptor).unwrap(),
            PinnedMemory::allocate(gpu, 8).unwrap(),
            other.zeros(1),
        ));
        assert!(event.is_done().unwrap() && gpu.is_idle(other.stream).unwrap());
    };
    use_wrappers();
    thread::scope(|scope| scope.spawn(use_wrappers).join()).unwrap();
    assert!(gpu.capture(bench.stream).unwrap().is_some());
    assert_eq!(raw::call("cuMemAlloc_v2", [raw::output(&mut 0), 8]), raw::CAPTURE_UNSUPPORTED);
    assert_fails(gpu.capture(bench.stream), "invalidated");
    assert_fails(gpu.end_capture(bench.stream), "INVALIDATED");
}

#[test]
fn each_misuse_of_a_capture_is_refused() {
    if !Double::new().rerun() {
        return;
    }
    let bench = Bench::on(0);
    let (gpu, stream, data) = (&bench.gpu, bench.stream, bench.zeros(1));
    let (owned, event) = (OwnedStream::new(gpu).unwrap(), Event::new(gpu).unwrap());
    let other = owned.handle();
    let invalidates = |misuse: &dyn Fn()| {
        gpu.begin_capture(stream).unwrap();
        misuse();
        assert_fails(gpu.end_capture(stream), "INVALIDATED");
    };
    assert_fails(gpu.begin_capture(Stream::default()), "CAPTURE_UNSUPPORTED");
    invalidates(&|| assert_fails(gpu.synchronize(stream), "CAPTURE_UNSUPPORTED"));
    invalidates(&|| assert_fails(event.record(other).and_then(|()| event.hold(stream)), "ISOLATION"));
    invalidates(&|| assert_fails(event.record(stream).and_then(|()| event.is_done()), "CAPTURED_EVENT"));
    assert_fails(event.hold(other), "INVALID_VALUE");
    invalidates(&|| {
        gpu.begin_capture(other).and_then(|()| event.record(other)).unwrap();
        assert_fails(event.hold(stream), "MERGE");
        assert_fails(gpu.end_capture(other), "INVALIDATED");
    });

    gpu.begin_capture(stream).and_then(|()| event.record(stream)).and_then(|()| event.hold(other)).unwrap();
    gpu.fill(other, data.address(), 0, 8).unwrap();
    assert_fails(gpu.end_capture(stream), "UNJOINED");
}
