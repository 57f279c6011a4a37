//! Ranks that are threads on one GPU need a hardware queue each, which the driver can fail to give them.

use std::sync::Barrier;

use unisono::Device::Cuda;
use unisono::{Buffer, Collectives, InPlace, Op, Stream};
use unisono_testkit::{Double, rerun};

use crate::on_devices;

const RANKS: usize = 4;

#[test]
fn threads_may_make_their_first_calls_on_new_streams_at_the_same_moment() {
    if !rerun(|command| Double::new().apply(command.env("SIMULATED_QUEUE_RACE", "20"))) {
        return;
    }
    let together = Barrier::new(RANKS);
    on_devices(&[Cuda(0); RANKS], |communicator| {
        // Each stream is likely to get the handle of the one before it.
        for is_captured in [false, false, true, true] {
            let (stream, mut values) = (Stream::new(Cuda(0))?, Buffer::from_slice(Cuda(0), &[1u32; 10])?);
            let mut sum = || communicator.on(&stream).all_reduce(InPlace, &mut values, Op::Sum);
            let graph = is_captured.then(|| stream.capture(&mut sum)).transpose()?;
            together.wait();
            graph.map_or_else(sum, |graph| graph.launch(&stream))?;
            stream.synchronize()?;
            assert_eq!(values.to_vec()?, [RANKS as u32; 10]);
        }
        Ok(())
    });
}
