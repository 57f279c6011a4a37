//! What only the front ends call. Their tests hold the host to a reference, and these hold the kernels to the host.

use unisono::experts::raw::{Call, Exchange, Kind, Scaling};
use unisono::{Buffer, DType, Device, Result};
use unisono_testkit::Double;

use crate::{Meeting, on_gpus, on_host, on_ranks};

const TOKENS: u32 = 40;
/// Each array has this many 16-bit words, which is more than any call uses.
const WORDS: usize = 1 << 14;

/// A rank's status, its count and its arrays.
type Outcome = (Result<()>, Vec<u32>, Vec<Vec<u16>>);

/// Counts, dispatches, quantises, repeats and combines arbitrary bits, in so little staging that each takes rounds.
///
/// `limit` may change the room of rank 1.
fn normal_pair(device: fn(usize) -> Device, limit: fn(&mut Call)) -> Vec<Outcome> {
    let meeting = Meeting::new(2);
    on_ranks("aa", device, |communicator, stream| {
        let (rank, mut bits) = (communicator.rank(), 1 + communicator.rank() as u32);
        let mut random = || {
            bits = bits.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            // One in 64 is NaN, infinite or -0.
            if bits >> 26 == 0 {
                [0xffc1, 0x7f80, 0xff80, 0x8000][(bits >> 8) as usize % 4]
            } else {
                (bits >> 10) as u16
            }
        };
        let arrays = [(); 3].map(|()| Vec::from_iter((0..WORDS).map(|_| random())));
        let inputs = arrays.map(|array| Buffer::from_slice(stream.device(), &array).unwrap());
        let choices = Vec::from_iter((0..2 * TOKENS).map(|_| i64::from(random() % 7) - 1));
        let choices = Buffer::from_slice(stream.device(), &choices).unwrap();
        let outputs = [(); 14].map(|()| Buffer::<u16>::zeroed(stream.device(), WORDS).unwrap());
        let [input, weights, bias] = inputs.each_ref().map(Buffer::address);
        let [mask, counts, expert_counts, routes, arrivals, rows, choices_output, weights_output, rest @ ..] =
            outputs.each_ref().map(Buffer::address);
        let [narrow, scales, narrow_rows, row_scales, sums, summed_weights] = rest;
        let call = |kind, dtype: DType, top_k, side_words| {
            let mut call =
                Call { tokens: TOKENS, most_tokens: TOKENS, capacity: 2 * TOKENS, ..Call::new(kind) };
            (call.signature.experts, call.signature.hidden, call.signature.dtype) = (6, 128, dtype as u32);
            (call.signature.top_k, call.signature.side_words) = (top_k, side_words);
            Call { choices: choices.address(), weights, mask, expert_counts, routes, arrivals, input, ..call }
        };
        let mut table = vec![0u32; 12];
        let mut calls = [
            Call { counts, ..call(Kind::Layout, DType::BF16, 2, 0) },
            call(Kind::Route, DType::BF16, 2, 0),
            Call { output: table.as_mut_ptr() as u64, ..call(Kind::Count, DType::BF16, 2, 0) },
            Call { output: rows, choices_output, weights_output, ..call(Kind::Dispatch, DType::BF16, 2, 0) },
            Call {
                output: narrow,
                side_output: scales,
                scaling: rank as u32 * Scaling::PowerOfTwo as u32,
                ..call(Kind::Quantize, DType::BF16, 0, 0)
            },
            Call {
                input: narrow,
                side_input: scales,
                output: narrow_rows,
                side_output: row_scales,
                ..call(Kind::Repeat, DType::F8E4M3, 0, 1)
            },
            Call {
                input: rows,
                side_input: weights_output,
                output: sums,
                side_output: summed_weights,
                biases: [bias, input],
                ..call(Kind::Combine, DType::BF16, 0, 2)
            },
        ];
        if rank == 1 {
            limit(&mut calls[3]);
        }
        let exchange = Exchange::new(&communicator, 0).unwrap();
        meeting.wait();
        // SAFETY: every array is longer than its calls need, and outlives them.
        let queued = unsafe { exchange.submit(&calls, false, stream.raw()) };
        let outcome = exchange.finish().and(queued.map(drop));
        meeting.wait();
        (outcome, table, outputs.iter().map(|array| array.to_vec().unwrap()).collect())
    })
}

#[test]
fn the_kernels_give_the_hosts_bits_for_any_input() {
    if !Double::new().rerun() {
        return;
    }
    for (host, gpu) in normal_pair(on_host, |_| {}).into_iter().zip(normal_pair(on_gpus, |_| {})) {
        host.0.and(gpu.0).unwrap();
        assert_eq!((host.1[0], &host.1), (TOKENS, &gpu.1));
        for (array, (host, gpu)) in host.2.iter().zip(&gpu.2).enumerate() {
            assert!(host == gpu && host.iter().any(|&word| word != 0), "array {array}");
        }
    }
}

#[test]
fn more_than_there_is_room_for_is_not_written() {
    if !Double::new().rerun() {
        return;
    }
    let few_rows = (|call: &mut Call| call.capacity = 3) as fn(&mut Call);
    let few_tokens = |call: &mut Call| (call.tokens, call.most_tokens, call.capacity) = (0, 9, 80);
    for device in [on_host, on_gpus] {
        for (limit, words, culprit, rows) in
            [(few_rows, "room for 3", 1, 3), (few_tokens, "room for 9", 0, 80)]
        {
            let ranks = normal_pair(device, limit);
            let errors = Vec::from_iter(ranks.iter().map(|rank| rank.0.as_ref().unwrap_err()));
            assert!(
                errors.iter().all(|it| it.to_string().contains(words) && it.rank() == Some(culprit)),
                "{errors:?}"
            );
            assert!(ranks[1].2[5][rows * 128..].iter().all(|&word| word == 0));
        }
    }
}
