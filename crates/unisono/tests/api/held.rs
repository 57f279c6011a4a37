//! A failed call holds its GPU stream until the program takes the failure.

use std::thread::sleep;
use std::time::{Duration, Instant};

use unisono::Device::Cuda;
use unisono::ErrorKind::InvalidUsage;
use unisono::internal::{poll_status, session};
use unisono::raw::{self, Call};
use unisono::{Buffer, Collective, Communicator, DType, Device, Op, Result, Stream};
use unisono_gpu::driver::{self, Gpu};
use unisono_testkit::Double;

use crate::processes::{assert_succeeded, launch};
use crate::{assert_fails, config, on_devices};

/// A call on which the ranks disagree, with a write to `witness` queued behind it.
struct Failed {
    stream: Stream,
    values: Buffer<f32>,
    witness: Buffer<u8>,
    gpu: Gpu,
}

impl Failed {
    fn new(communicator: &Communicator, count: usize, from_graph: bool) -> Result<Self> {
        let device = communicator.device();
        let Cuda(ordinal) = device else { unreachable!() };
        let (stream, witness) = (Stream::new(device)?, Buffer::zeroed(device, 1)?);
        let values = Buffer::from_slice(device, &vec![1f32; count])?;
        let (address, op) = (values.address() as *mut u8, [Op::Sum, Op::Max][communicator.rank()]);
        let call = Call::collective(Collective::AllReduce, address, address, count, DType::F32).op(op);
        // SAFETY: the buffers and the stream are kept until the stream has drained.
        let queue = || unsafe {
            raw::submit(communicator, &[call], &[stream.raw()])?;
            raw::fill(device, stream.raw(), witness.address() as *mut u8, 1, 1)
        };
        if from_graph { stream.capture(queue)?.launch(&stream) } else { queue() }?;
        let began = Instant::now();
        while !session(communicator).abort_flag().is_raised() {
            assert!(began.elapsed() < Duration::from_secs(60), "the disagreement went unnoticed");
            sleep(Duration::from_millis(10));
        }
        Ok(Self { stream, values, witness, gpu: Gpu::open(ordinal)? })
    }

    fn handle(&self) -> driver::Stream {
        // SAFETY: the stream is alive.
        unsafe { driver::Stream::from_raw(self.stream.raw().as_ptr()) }
    }

    fn assert_held(&self, time: Duration) -> Result<()> {
        sleep(time);
        assert!(!self.gpu.is_idle(self.handle())?);
        assert_eq!(self.witness.to_vec()?, [0]);
        Ok(())
    }

    fn assert_goes_on_with_nan(&self) -> Result<()> {
        self.gpu.synchronize(self.handle())?;
        assert_eq!(self.witness.to_vec()?, [1]);
        assert!(self.values.to_vec()?.iter().all(|value| value.is_nan()));
        Ok(())
    }
}

fn is_held_until(
    communicator: &Communicator,
    (count, from_graph): (usize, bool),
    take: fn(&Communicator),
) -> Result<()> {
    let failed = Failed::new(communicator, count, from_graph)?;
    failed.assert_held(Duration::from_millis(300))?;
    take(communicator);
    failed.assert_goes_on_with_nan()
}

const WAYS_TO_TAKE: [fn(&Communicator); 6] = [
    |communicator| _ = assert_fails(communicator.status(), InvalidUsage, "max"),
    |communicator| _ = assert_fails(communicator.finish(), InvalidUsage, "max"),
    |communicator| communicator.abort_handle().abort(),
    |communicator| {
        let barrier =
            Call::collective(Collective::Barrier, std::ptr::null(), std::ptr::null_mut(), 0, DType::U8);
        // SAFETY: a barrier has no buffers.
        assert_fails(unsafe { raw::submit(communicator, &[barrier], &[]) }, InvalidUsage, "max");
    },
    |communicator| _ = assert_fails(communicator.split(Some(0), 0), InvalidUsage, "max"),
    |communicator| {
        let buffer = Buffer::<u8>::zeroed(communicator.device(), 1).unwrap();
        assert_fails(communicator.register(&buffer), InvalidUsage, "max");
    },
];
const CALLS: [(usize, bool); 4] = [(101, false), (101, true), (300_001, false), (300_001, true)];

#[test]
fn by_spinning_kernels() {
    if Double::new().rerun() {
        for (call, take) in CALLS.into_iter().cycle().zip(WAYS_TO_TAKE) {
            on_devices(&[Cuda(0), Cuda(1)], |communicator| is_held_until(&communicator, call, take));
        }
    }
}

#[test]
fn by_time_sliced_processes() -> Result<()> {
    if let Some(ends) = launch(2, |_, command| Double::new().devices(1).apply(command)) {
        assert_succeeded(&ends);
        return Ok(());
    }
    let world = Communicator::from_env_with(Device::auto(0), &config())?;
    for (call, take) in CALLS.into_iter().cycle().zip(WAYS_TO_TAKE) {
        is_held_until(&world.split(Some(0), 0)?.unwrap(), call, take)?;
    }
    Ok(())
}

#[test]
fn only_a_stream_that_nobody_asks_about_ends_in_a_device_error() {
    if !Double::new().rerun() {
        return;
    }
    on_devices(&[Cuda(0), Cuda(1)], |communicator| {
        let failed = Failed::new(&communicator, 101, false)?;
        if communicator.rank() == 0 {
            assert!(failed.gpu.synchronize(failed.handle()).is_err());
            return Ok(());
        }
        assert_fails(poll_status(&communicator), InvalidUsage, "max");
        failed.assert_held(Duration::from_secs(13))?;
        communicator.abort_handle().abort();
        failed.assert_goes_on_with_nan()
    });
}
