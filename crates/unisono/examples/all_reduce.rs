//! Averages a vector over the ranks of a job, on a GPU if there is one and on the host if not.
//!
//! `unisono run -n 4 -- target/debug/examples/all_reduce`; torchrun, mpirun and srun can start it too.

use unisono::{Buffer, Collectives, Communicator, Device, InPlace, Op, Result, Stream};

fn main() -> Result<()> {
    let device = Device::auto(unisono::local_rank()?);
    let communicator = Communicator::from_env(device)?;
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    let stream = Stream::new(device)?;

    let mut values = Buffer::from_slice(device, &vec![rank as f32; 1 << 20])?;
    // Optional: peers can now use the buffer in place.
    let _window = communicator.register(&values)?;
    communicator.on(&stream).all_reduce(InPlace, &mut values, Op::Average)?;
    stream.synchronize()?;

    let average = (ranks - 1) as f32 / 2.0;
    assert!(values.to_vec()?.iter().all(|&value| value == average));
    println!("rank {rank} of {ranks} on {device}: the average is {average}");
    Ok(())
}
