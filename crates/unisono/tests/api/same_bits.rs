//! A reduction's bits depend on neither the device nor the size of the message.

use unisono::verify::Pattern;
use unisono::{Buffer, Collectives, Device, Element, F8E4M3Fnuz, F8E5M2Fnuz, InPlace, Op, Stream, bf16};
use unisono_testkit::Double;

use crate::on_devices;

const COUNTS: [usize; 4] = [3, 1001, 20_011, 150_001];

/// Rank 0's result for each count, which all use the start of the same inputs.
fn results<T: Element>(device: Device, op: Op, ranks: usize) -> Vec<Vec<T>> {
    let mut by_rank = on_devices(&vec![device; ranks], |communicator| {
        let stream = Stream::new(device)?;
        let reduce = |count| {
            let mut values = vec![T::zeroed(); count];
            let input = Pattern::arbitrary(T::DTYPE, op, ranks, 11).input(communicator.rank());
            input.fill(bytemuck::cast_slice_mut(&mut values));
            let mut buffer = Buffer::from_slice(device, &values)?;
            communicator.on(&stream).all_reduce(InPlace, &mut buffer, op)?;
            stream.synchronize()?;
            Ok(buffer)
        };
        // Freeing GPU memory would wait for a peer's kernel, so all buffers are kept until the end.
        COUNTS.into_iter().map(reduce).collect::<unisono::Result<Vec<_>>>()
    });
    by_rank.swap_remove(0).iter().map(|buffer| buffer.to_vec().unwrap()).collect()
}

fn check<T: Element>(op: Op, ranks: usize, is_nan: fn(T) -> bool) {
    let (host, gpu) = (results::<T>(Device::Host, op, ranks), results::<T>(Device::auto(0), op, ranks));
    for result in host.iter().chain(&gpu) {
        let differs = |(&a, &b): (&T, &T)| {
            bytemuck::bytes_of(&a) != bytemuck::bytes_of(&b) && !(is_nan(a) && is_nan(b))
        };
        let first = result.iter().zip(&host[COUNTS.len() - 1]).position(differs);
        assert_eq!(first, None, "{op} of {} {}", result.len(), T::DTYPE);
    }
}

#[test]
fn the_gpu_and_the_host_agree_at_every_size() {
    if Double::new().rerun() {
        check(Op::Sum, 3, f32::is_nan);
        check(Op::Average, 3, bf16::is_nan);
        // A sixth of a subnormal number can be a tie.
        check(Op::Average, 6, f32::is_nan);
        check(Op::Average, 6, f64::is_nan);
    }
}

#[test]
fn an_amd_gpu_and_the_host_agree_at_every_size() {
    if Double::hip("gfx942").rerun() {
        assert_eq!(Device::auto(0), Device::Hip(0));
        check(Op::Sum, 3, f32::is_nan);
        // FNUZ has only one NaN, so even that must match.
        check::<F8E4M3Fnuz>(Op::Sum, 3, |_| false);
        check::<F8E5M2Fnuz>(Op::Average, 3, |_| false);
    }
}
