//! Kernels behave as on a card, traps included, and their mistakes are caught.

use std::thread;

use half::{bf16, f16};
use unisono_gpu::driver::{Launch, OwnedStream, PinnedMemory};
use unisono_testkit::Double;

use crate::bench::{A_WHILE, Bench, HostWord, assert_fails, eventually, grid};
use crate::raw;

#[test]
fn barriers_votes_and_lines_work_in_both_sizes_of_wave() {
    if ![32, 64].into_iter().any(|lanes| Double::new().wave(lanes).rerun()) {
        return;
    }
    let bench = Bench::on(0);
    let (data, flags) = (bench.zeros(256), bench.zeros(2));
    for _ in 0..2 {
        bench.start("votes", 1, 128, [data.address(), 0, 100]);
        let [lanes, block_voted, never_written] = bench.read(data.address());
        assert_eq!((lanes, block_voted), (bench.gpu.info().wave.into(), 1));
        assert_ne!(never_written, 0);
    }
    bench.start("lines", 2, 128, [data.address(), flags.address(), 100]);
    assert_eq!(bench.read(flags.address()), [100, 72 * 5050]);
    assert_eq!(raw::call("simulatedLaunchCount", []), 3);
}

#[test]
fn conversions_round_to_nearest_even() {
    if !Double::new().rerun() {
        return;
    }
    let near_ties = |upper: u32| [0, 1, 0xfff].map(|lower| f32::from_bits(upper << 12 | lower));
    let floats: Vec<f32> = (0..1 << 20).flat_map(near_ties).filter(|float| !float.is_nan()).collect();
    let mut words: Vec<u64> = floats.iter().map(|float| float.to_bits().into()).collect();
    let (bench, host, bytes) = (Bench::on(0), words.as_mut_ptr() as u64, words.len() * 8);
    let data = bench.zeros(words.len());
    bench.gpu.copy(bench.stream, data.address(), host, bytes).unwrap();
    bench.start("convert", 1, 1, [data.address(), 0, words.len() as u64]);
    bench.gpu.copy(bench.stream, host, data.address(), bytes).unwrap();
    for (float, word) in floats.into_iter().zip(words) {
        let half = f16::from_f32(float);
        let expected = (half.to_bits(), bf16::from_f32(float).to_bits(), half.to_f32().to_bits());
        assert_eq!((word as u16, (word >> 16) as u16, (word >> 32) as u32), expected, "{float:e}");
    }
}

#[test]
fn a_bad_access_fails_its_device_for_good() {
    let Some(output) = Double::new().rerun_output() else {
        let benches = [0, 1, 2, 3].map(Bench::on);
        let (short, ungranted) = (raw::allocate_plain(&benches[0].gpu, 8), benches[0].zeros(1));
        let (misaligned, freed) = (benches[2].zeros(2), benches[3].zeros(1));
        let addresses = [short, ungranted.address(), misaligned.address() + 4, freed.address()];
        drop(freed);
        for (bench, address) in benches.iter().zip(addresses) {
            bench.start("add", 1, 2, [address, 0, 1]);
            assert_fails(bench.finish(), "_ADDRESS");
            assert_fails(OwnedStream::new(&bench.gpu), "_ADDRESS");
        }
        return;
    };
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    for (line, reason) in errors.lines().zip(["not mapped", "no access", "not aligned", "not mapped"]) {
        assert!(line.contains("kernel add") && line.contains(reason), "{errors}");
    }
    assert_eq!(errors.lines().count(), 4);
}

#[test]
fn a_block_over_its_bound_and_a_barrier_that_cannot_complete_are_errors() {
    if !Double::new().rerun() {
        return;
    }
    let bench = Bench::on(0);
    assert_fails(bench.launch(bench.kernel("add"), bench.stream, grid(1, 65), [0; 3]), "INVALID_VALUE");
    bench.start("split_barrier", 1, 32, [0; 3]);
    assert_fails(bench.finish(), "LAUNCH_FAILED");
}

#[test]
fn an_overlapping_kernel_must_wait_before_it_touches_memory() {
    if !Double::new().rerun() {
        return;
    }
    let bench = Bench::on(0);
    let (data, shape) = (bench.zeros(1), Launch { overlap: true, ..grid(1, 1) });
    bench.launch(bench.kernel("add_after_previous"), bench.stream, shape, [data.address(), 0, 3]).unwrap();
    assert_eq!(bench.read(data.address()), [3]);
    bench.launch(bench.kernel("add"), bench.stream, shape, [data.address(), 0, 3]).unwrap();
    assert_fails(bench.finish(), "LAUNCH_FAILED");
}

#[test]
fn a_multiprocessor_holds_no_more_than_two_small_blocks() {
    if !Double::new().rerun() {
        return;
    }
    let (bench, observer) = (Bench::on(0), Bench::on(0));
    let (count, give_up) = (bench.zeros(1), HostWord::new(&bench.gpu));
    bench.start("meet", 17, 1, [count.address(), give_up.address(), 0]);
    eventually(|| observer.read(count.address()) == [16]);
    thread::sleep(A_WHILE);
    assert_eq!(observer.read(count.address()), [16]);
    give_up.set(1);
    assert_eq!(bench.read(count.address()), [17]);
}

#[test]
fn loading_and_freeing_wait_for_kernels_but_the_wrappers_memory_does_not() {
    if !Double::new().rerun() {
        return;
    }
    let (bench, other) = (Bench::on(0), Bench::on(0));
    let _entered = bench.gpu.enter().unwrap();
    let (stop, plain, mut pinned) = (HostWord::new(&bench.gpu), raw::allocate_plain(&bench.gpu, 8), 0);
    assert_eq!(raw::call("cuMemHostAlloc", [raw::output(&mut pinned), 8, 0]), 0);
    bench.start("spin", 2, 128, [0, stop.address(), 0]);
    drop((other.zeros(1), PinnedMemory::allocate(&bench.gpu, 8).unwrap()));
    let free = |function, address| {
        let _entered = bench.gpu.enter().unwrap();
        assert_eq!(raw::call(function, [address]), 0);
    };
    thread::scope(|scope| {
        let blocked = [
            scope.spawn(|| drop(Bench::on(0))),
            scope.spawn(|| free("cuMemFree_v2", plain)),
            scope.spawn(|| free("cuMemFreeHost", pinned)),
        ];
        thread::sleep(A_WHILE);
        let finished = blocked.map(|call| call.is_finished());
        stop.set(1);
        assert_eq!(finished, [false; 3]);
    });
}

#[test]
fn eight_ranks_of_polling_blocks_make_progress_on_few_cores() {
    if ![false, true].into_iter().any(|sanitized| Double::new().sanitized(sanitized).rerun()) {
        return;
    }
    let ranks = [0, 0, 1, 1, 2, 2, 3, 3].map(Bench::on);
    let (kernels, tokens) = (
        ranks.each_ref().map(|rank| rank.kernel("ring")),
        PinnedMemory::allocate(&ranks[0].gpu, 32).unwrap(),
    );
    for (number, (rank, kernel)) in (0..).zip(ranks.iter().zip(kernels)) {
        rank.launch(kernel, rank.stream, grid(4, 128), [number, tokens.address(), 50]).unwrap();
    }
    ranks.iter().for_each(|rank| rank.finish().unwrap());
    assert_eq!(ranks[0].read(tokens.address()), [400; 4]);
}
