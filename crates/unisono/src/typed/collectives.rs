//! The calls, each written once for communicators, streams and groups.

use std::ptr::{null, null_mut};

use super::norm::RmsNorm;
use super::operands::{Input, Operator, Slice, SliceMut};
use super::parts::{check_device, collective};
use super::targets::{Group, Target};
use crate::raw::Call;
use crate::raw::fit::check_counts;
use crate::{Collective, DType, Element, Op, Result};

/// The operator of a collective that does not reduce.
const UNUSED: Op = Op::Sum;

/// The calls that ranks make. It cannot be implemented outside this library.
///
/// | on | a call |
/// | --- | --- |
/// | a host [`Communicator`](crate::Communicator) | is complete when it returns |
/// | [`communicator.on(&stream)`](crate::Communicator::on) | is queued on the stream |
/// | a [`Group`] | runs with the others when the group ends |
///
/// Counts come from the buffers' lengths, which must fit exactly. A *part* is one rank's share of a buffer. A buffer
/// that a rank does not use may be empty, and a collective on empty buffers does nothing. With [`InPlace`] as the
/// input, the output's buffer holds both, and is as long as the longer.
///
/// `'a` is how long buffers are borrowed: for the call, or until the end of its group.
///
/// ```
/// use unisono::{Collectives, Communicator, Device, InPlace, Op, Result};
///
/// fn work(communicator: &Communicator) -> Result<()> {
///     let rank = communicator.rank();
///
///     let mut ranks = [0; 3];
///     communicator.all_gather(&[rank as u32], &mut ranks)?;
///     assert_eq!(ranks, [0, 1, 2]);
///
///     let mut sum = [0];
///     communicator.reduce_scatter(&ranks, &mut sum, Op::Sum)?;
///     assert_eq!(sum, [3 * rank as u32]);
///
///     communicator.broadcast(InPlace, &mut sum, 2)?;
///     assert_eq!(sum, [6]);
///     Ok(())
/// }
///
/// let communicators = Communicator::all(&[Device::Host; 3])?;
/// std::thread::scope(|scope| {
///     for communicator in communicators {
///         scope.spawn(move || work(&communicator).unwrap());
///     }
/// });
/// # Ok::<(), unisono::Error>(())
/// ```
///
/// [`InPlace`]: crate::InPlace
pub trait Collectives<'a>: Target<'a> {
    /// Gives every rank the reduction of all inputs.
    fn all_reduce<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
        operator: impl Into<Operator<'a, T>>,
    ) -> Result<()> {
        collective(self, Collective::AllReduce, input.into_slice(), output.into(), operator.into(), 0)
    }

    /// Adds the sum of all inputs to the residual, and writes the RMSNorm of each of its rows, times the weight.
    ///
    /// A row is as long as the weight: a multiple of 8, up to 32,768. `T` is `bf16`, `f16` or `f32`.
    ///
    /// ```
    /// use unisono::{Collectives, Communicator, Device, InPlace, RmsNorm};
    ///
    /// let communicator = Communicator::from_env(Device::Host)?;
    /// let (mut rows, mut residual) = ([1.0f32; 16], [3.0; 16]);
    /// communicator.all_reduce_rms_norm(InPlace, &mut residual, &[0.5; 8], &mut rows, RmsNorm::new(0.0))?;
    /// assert_eq!((residual, rows), ([4.0; 16], [0.5; 16]));
    /// # Ok::<(), unisono::Error>(())
    /// ```
    fn all_reduce_rms_norm<T: Element, Q: Element>(
        &self,
        input: impl Input<'a, T>,
        residual: impl Into<SliceMut<'a, T>>,
        weight: impl Into<Slice<'a, T>>,
        output: impl Into<SliceMut<'a, T>>,
        norm: RmsNorm<'a, Q>,
    ) -> Result<()> {
        norm.submit(self, input.into_slice(), residual.into(), weight.into(), output.into())
    }

    /// Gives `root` the reduction of all inputs. Other ranks' outputs are not used.
    fn reduce<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
        operator: impl Into<Operator<'a, T>>,
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Reduce, input.into_slice(), output.into(), operator.into(), root)
    }

    /// Gives every rank the input of `root`. Other ranks' inputs are not used.
    fn broadcast<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Broadcast, input.into_slice(), output.into(), UNUSED.into(), root)
    }

    /// Gives every rank all inputs, in rank order. In place, a rank's input is its part of the buffer.
    fn all_gather<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
    ) -> Result<()> {
        collective(self, Collective::AllGather, input.into_slice(), output.into(), UNUSED.into(), 0)
    }

    /// Gives rank `r` part `r` of the reduction of all inputs. In place, it replaces that part of the buffer.
    fn reduce_scatter<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
        operator: impl Into<Operator<'a, T>>,
    ) -> Result<()> {
        collective(self, Collective::ReduceScatter, input.into_slice(), output.into(), operator.into(), 0)
    }

    /// Gives rank `r` part `r` of every input, in rank order.
    fn all_to_all<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
    ) -> Result<()> {
        collective(self, Collective::AllToAll, input.into_slice(), output.into(), UNUSED.into(), 0)
    }

    /// Gives `root` all inputs, in rank order. Other ranks' outputs are not used.
    ///
    /// In place, the root's input is its part of the buffer, and another rank's buffer is its input.
    fn gather<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Gather, input.into_slice(), output.into(), UNUSED.into(), root)
    }

    /// Gives rank `r` part `r` of the input of `root`. Other ranks' inputs are not used.
    ///
    /// In place, the root's buffer stays as it is, and another rank's buffer is its output.
    fn scatter<T: Element>(
        &self,
        input: impl Input<'a, T>,
        output: impl Into<SliceMut<'a, T>>,
        root: usize,
    ) -> Result<()> {
        collective(self, Collective::Scatter, input.into_slice(), output.into(), UNUSED.into(), root)
    }

    /// An all-to-all whose parts differ in length: rank `r` is sent the next `input_counts[r]` elements of the input,
    /// and fills the next `output_counts[r]` of the output.
    ///
    /// It is a group of sends and receives. Make those directly for parts that are not in rank order.
    fn all_to_all_v<T: Element>(
        &self,
        input: impl Into<Slice<'a, T>>,
        input_counts: &[usize],
        output: impl Into<SliceMut<'a, T>>,
        output_counts: &[usize],
    ) -> Result<()> {
        let (mut input, mut output) = (input.into(), output.into());
        check_counts(self.communicator(), Collective::AllToAll, "input", input_counts, input.len())?;
        check_counts(self.communicator(), Collective::AllToAll, "output", output_counts, output.len())?;
        self.group(move |group| {
            for (peer, (&sent, &received)) in input_counts.iter().zip(output_counts).enumerate() {
                let (from, to);
                (from, input) = input.split_at(sent)?;
                (to, output) = output.split_at(received)?;
                group.send(from, peer)?;
                group.receive(to, peer)?;
            }
            Ok(())
        })
    }

    /// Lets no rank go on before all have come this far. On a GPU it is the stream that waits.
    fn barrier(&self) -> Result<()> {
        let call = Call::collective(Collective::Barrier, null(), null_mut(), 0, DType::U8);
        // SAFETY: the call uses no memory.
        unsafe { self.submit(&[call], std::iter::empty()) }
    }

    /// Sends to `peer`, whose next receive from this rank must have the same size, even if that is 0.
    ///
    /// It may wait for that receive, so ranks that send to each other, or to themselves, need a [group](Self::group).
    fn send<T: Element>(&self, input: impl Into<Slice<'a, T>>, peer: usize) -> Result<()> {
        let input = input.into();
        check_device(self.communicator(), &"send", "input", input)?;
        let call = Call::send(input.at(0), input.len(), T::DTYPE, peer);
        // SAFETY: the call reads just the slice, which is borrowed for 'a and on this device.
        unsafe { self.submit(&[call], input.memory.into_iter()) }
    }

    /// Receives the next [send](Self::send) of `peer` to this rank.
    fn receive<T: Element>(&self, output: impl Into<SliceMut<'a, T>>, peer: usize) -> Result<()> {
        let SliceMut(output) = output.into();
        check_device(self.communicator(), &"receive", "output", output)?;
        let call = Call::receive(output.at(0), output.len(), T::DTYPE, peer);
        // SAFETY: the call writes just the slice, which is borrowed exclusively for 'a and on this device.
        unsafe { self.submit(&[call], output.memory.into_iter()) }
    }

    /// Runs the calls that `build` makes on the group as one: the collectives in order, and then all sends and
    /// receives at once. On a GPU that is one launch.
    ///
    /// If `build` fails or any call has a bad argument, none runs. A group within a group joins it.
    ///
    /// ```
    /// use unisono::{Collectives, Communicator, Device};
    ///
    /// let communicator = Communicator::from_env(Device::Host)?;
    /// let (rank, ranks) = (communicator.rank(), communicator.ranks());
    /// let (right, left) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    /// let (mine, mut theirs) = ([rank as u64], [u64::MAX]);
    /// communicator.group(|group| {
    ///     group.send(&mine, right)?;
    ///     group.receive(&mut theirs, left)
    /// })?;
    /// assert_eq!(theirs, [left as u64]);
    /// # Ok::<(), unisono::Error>(())
    /// ```
    fn group(&self, build: impl FnOnce(&Group<'_, 'a>) -> Result<()>) -> Result<()> {
        Group::run(self, build)
    }
}
