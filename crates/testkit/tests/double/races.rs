//! The sanitizer catches planted races, and passes sound programs.

use std::process::Output;
use std::thread;

use unisono_gpu::compiler::{Source, build};
use unisono_gpu::driver::{Event, OwnedStream};
use unisono_testkit::Double;

use crate::bench::{Bench, SOURCE, assert_fails, grid};

fn sanitized() -> Double {
    Double::new().sanitized(true)
}

#[track_caller]
fn assert_race(output: Output) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(errors.contains("data race") && errors.contains("kernels.cu:"), "{errors}");
    assert_eq!(output.status.code(), Some(66));
}

/// The second rank is a thread on another GPU, and reaches the first's memory at other addresses.
fn two_ranks_take_turns() {
    let [first, second] = [0, 1].map(Bench::on);
    let memory = first.zeros(256);
    let (export, descriptor) = first.gpu.export(memory.address(), memory.len()).unwrap().unwrap();
    let imported = second.gpu.import(&export, descriptor).unwrap();
    thread::scope(|scope| {
        for (rank, bench, start) in [(0, &first, memory.address()), (1, &second, imported.address())] {
            scope.spawn(move || {
                bench.start("take_turns", 1, 128, [start, start + 1024, rank]);
                bench.finish().unwrap();
            });
        }
    });
    assert_eq!(first.read(memory.address()), [100; 128]);
}

#[test]
fn released_writes_pass() {
    if sanitized().rerun() {
        two_ranks_take_turns();
        let bench = Bench::on(0);
        let (data, flags) = (bench.zeros(256), bench.zeros(2));
        bench.start("lines", 2, 128, [data.address(), flags.address(), 100]);
        assert_eq!(bench.read(flags.address()), [100, 72 * 5050]);
    }
}

#[test]
fn a_planted_missing_release_is_caught() {
    match sanitized().plant("store_release(args.flag", "store_relaxed(args.flag").rerun_output() {
        Some(output) => assert_race(output),
        None => two_ranks_take_turns(),
    }
}

#[test]
fn a_race_between_blocks_is_caught() {
    let Some(output) = sanitized().plant("block_index() * block_size() + ", "").rerun_output() else {
        let bench = Bench::on(0);
        let data = bench.zeros(1);
        bench.start("add", 2, 1, [data.address(), 0, 1]);
        return bench.finish().unwrap();
    };
    assert_race(output);
}

#[test]
fn a_plant_that_finds_no_text_is_an_error() {
    if Double::new().plant_in(SOURCE.name, "no such text", "").rerun() {
        build(90, &Source { name: "another.cu", ..SOURCE }, None).unwrap();
        assert_fails(build(90, &SOURCE, None), "was not found");
    }
}

fn add_from_two_streams(order: impl Fn(&Bench, &OwnedStream, &OwnedStream)) {
    let bench = Bench::on(0);
    let (kernel, streams) = (bench.kernel("add"), [(); 2].map(|()| OwnedStream::new(&bench.gpu).unwrap()));
    // Fresh memory often lands where freed memory was, which must not look like a race.
    for _ in 0..5 {
        let data = bench.zeros(256);
        for turn in 0..40 {
            let (this, next) = (&streams[turn % 2], &streams[1 - turn % 2]);
            bench.launch(kernel, this.handle(), grid(4, 64), [data.address(), 0, 1]).unwrap();
            order(&bench, this, next);
        }
        streams.iter().for_each(|stream| bench.gpu.synchronize(stream.handle()).unwrap());
        assert_eq!(bench.read(data.address()), [40; 256]);
    }
}

#[test]
fn events_and_the_host_order_streams() {
    if !sanitized().rerun() {
        return;
    }
    add_from_two_streams(|bench, this, next| {
        let event = Event::new(&bench.gpu).unwrap();
        event.record(this.handle()).and_then(|()| event.hold(next.handle())).unwrap();
    });
    add_from_two_streams(|bench, this, _| {
        thread::scope(|scope| scope.spawn(|| bench.gpu.synchronize(this.handle())).join()).unwrap().unwrap();
    });
}

#[test]
fn unordered_streams_race() {
    match sanitized().rerun_output() {
        Some(output) => assert_race(output),
        None => add_from_two_streams(|_, _, _| ()),
    }
}
