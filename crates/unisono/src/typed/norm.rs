//! The typed form of an all-reduce that ends in a norm.

use super::operands::{Slice, SliceMut};
use super::parts::check_device;
use super::targets::Target;
use crate::raw::fit::check_len;
use crate::raw::{self, Call};
use crate::{Collective, Element, F8E4M3, Result};

const CALL: Collective = Collective::AllReduce;

/// The constants of an RMSNorm, and perhaps a second output of `Q`, which is `e4m3` in the device's encoding.
///
/// [`Collectives::all_reduce_rms_norm`](crate::Collectives::all_reduce_rms_norm) takes one.
#[derive(Debug)]
#[must_use]
pub struct RmsNorm<'a, Q: Element = F8E4M3> {
    epsilon: f32,
    weight_bias: f32,
    quantized: Option<(SliceMut<'a, Q>, Scales<'a>)>,
}

#[derive(Debug)]
enum Scales<'a> {
    Given(Slice<'a, f32>),
    ByRow(SliceMut<'a, f32>),
}

impl<'a> RmsNorm<'a> {
    /// `epsilon` is added to a row's mean square. It must be the same on every rank.
    pub fn new(epsilon: f32) -> Self {
        Self { epsilon, weight_bias: 0.0, quantized: None }
    }

    /// Also writes the output over `scale`: one element, which is read each time that the call runs.
    pub fn quantized<Q: Element>(
        self,
        output: impl Into<SliceMut<'a, Q>>,
        scale: impl Into<Slice<'a, f32>>,
    ) -> RmsNorm<'a, Q> {
        self.with(output.into(), Scales::Given(scale.into()))
    }

    /// The same with a scale for each row, which the call finds and writes to `scales`.
    pub fn quantized_by_row<Q: Element>(
        self,
        output: impl Into<SliceMut<'a, Q>>,
        scales: impl Into<SliceMut<'a, f32>>,
    ) -> RmsNorm<'a, Q> {
        self.with(output.into(), Scales::ByRow(scales.into()))
    }

    fn with<Q: Element>(self, output: SliceMut<'a, Q>, scales: Scales<'a>) -> RmsNorm<'a, Q> {
        RmsNorm { epsilon: self.epsilon, weight_bias: self.weight_bias, quantized: Some((output, scales)) }
    }
}

impl<'a, Q: Element> RmsNorm<'a, Q> {
    /// Adds `bias` to every weight. Gemma's norms have 1.
    pub fn weight_bias(self, bias: f32) -> Self {
        Self { weight_bias: bias, ..self }
    }

    /// An `input` of `None` is in place.
    pub(super) fn submit<T: Element>(
        self,
        target: &(impl Target<'a> + ?Sized),
        input: Option<Slice<'a, T>>,
        SliceMut(residual): SliceMut<'a, T>,
        weight: Slice<'a, T>,
        SliceMut(output): SliceMut<'a, T>,
    ) -> Result<()> {
        let (input, count) = (input.unwrap_or(output), input.unwrap_or(output).len());
        let (from, to) = (locate(target, "input", input, count)?, locate(target, "output", output, count)?);
        let mut norm = raw::RmsNorm::new(
            locate(target, "residual", residual, count)?,
            locate(target, "weight", weight, weight.len())?,
            weight.len(),
            self.epsilon,
        );
        let mut used = [input.memory, output.memory, residual.memory, weight.memory, None, None];
        if let Some((SliceMut(quantized), scales)) = self.quantized {
            let codes = locate(target, "quantized output", quantized, count)?;
            (norm, used[4], used[5]) = match scales {
                Scales::Given(scale) => {
                    let address = locate(target, "scale", scale, 1)?;
                    (norm.quantized(codes, Q::DTYPE, address.cast()), quantized.memory, scale.memory)
                }
                Scales::ByRow(SliceMut(scales)) => {
                    let address = locate(target, "scale", scales, count / weight.len().max(1))?;
                    (norm.quantized_by_row(codes, Q::DTYPE, address.cast()), quantized.memory, scales.memory)
                }
            };
        }
        let call =
            Call::collective(CALL, from, to, count, T::DTYPE).rms_norm(norm.weight_bias(self.weight_bias));
        // SAFETY: the call stays within slices that are borrowed for 'a, its outputs exclusively, and on this device.
        unsafe { target.submit(&[call], used.into_iter().flatten()) }
    }
}

/// The address of a slice that must have `len` elements.
fn locate<'a, T: Element>(
    target: &(impl Target<'a> + ?Sized),
    role: &'static str,
    slice: Slice<'_, T>,
    len: usize,
) -> Result<*mut u8> {
    check_len(target.communicator().rank(), CALL, role, slice.len(), len)?;
    check_device(target.communicator(), &CALL, role, slice).map(|()| slice.at(0))
}
