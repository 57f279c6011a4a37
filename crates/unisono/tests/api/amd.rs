//! The encodings of fp8, on simulated AMD GPUs.

use unisono::ErrorKind::{InvalidArgument, InvalidUsage};
use unisono::{Buffer, Collectives, Communicator, Device, F8E4M3, InPlace, Op, Result, Stream};
use unisono_testkit::Double;

use crate::assert_fails;

#[test]
fn cards_whose_encodings_differ_form_no_communicator() {
    if Double::hip("gfx942,gfx950").rerun() {
        assert_fails(Communicator::all(&[Device::Hip(0), Device::Hip(1)]), InvalidUsage, "encoding of fp8");
    }
}

#[test]
fn the_other_encoding_is_moved_but_not_reduced() -> Result<()> {
    if !Double::hip("gfx942").rerun() {
        return Ok(());
    }
    let device = Device::auto(0);
    assert_eq!((device, Device::hip_count()?), (Device::Hip(0), 4));
    let (communicator, stream) = (Communicator::from_env(device)?, Stream::new(device)?);
    let input = Buffer::from_slice(device, &[F8E4M3::from_f32(448.)])?;
    let mut output = Buffer::<F8E4M3>::zeroed(device, 1)?;
    let on = communicator.on(&stream);
    assert_fails(
        on.all_reduce(InPlace, &mut output, Op::Sum),
        InvalidArgument,
        "its encoding is fp8e4m3fnuz",
    );
    on.all_gather(&input, &mut output)?;
    stream.synchronize()?;
    assert_eq!(output.to_vec()?[0].to_f32(), 448.);
    Ok(())
}
