//! Shares a rank's channels out among the calls of a group.
//!
//! A channel pays for its waits in every round, however little the round moves. So calls that each took all channels,
//! in turn, would spend most of their time waiting. Side by side on a few channels each, they wait once.

use std::num::NonZeroU8;

use crate::{Call, Shape, Signature};

/// The most calls that run side by side.
const MOST_ABREAST: usize = 16;
/// Under this many bytes together, calls are quickest as packets, which need no channels.
const LEAST_BYTES: u64 = 2 << 20;

/// A call's part of the bytes of the calls that run beside it, in 256ths. Ranks must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share(pub(crate) NonZeroU8);

impl Share {
    pub(crate) fn fraction(self) -> f64 {
        f64::from(self.0.get()) / 256.0
    }
}

/// A group's calls, each with its share.
pub fn with_shares(calls: &[Call], ranks: usize) -> impl Iterator<Item = Call> {
    let bytes = move |Call { signature, .. }: &Call| {
        signature.bytes() * Shape { collective: signature.collective, ranks, root: 0 }.most_parts() as u64
    };
    let abreast = calls.len().div_ceil(calls.len().div_ceil(MOST_ABREAST).max(1)).max(1);
    calls.chunks(abreast).flat_map(move |calls| {
        let all: u64 = calls.iter().map(bytes).sum();
        calls.iter().map(move |call| {
            let part =
                (calls.len() > 1 && all >= LEAST_BYTES).then(|| (256 * bytes(call) / all).clamp(1, 255));
            let share = part.and_then(|part| NonZeroU8::new(part as u8)).map(Share);
            Call { signature: Signature { share, ..call.signature }, ..*call }
        })
    })
}

#[cfg(test)]
mod tests {
    use unisono_numeric::DType;

    use super::*;
    use crate::Collective;

    fn shares(kibibytes: &[u64]) -> Vec<u8> {
        let call = |&size| Call {
            signature: Signature::new(Collective::AllGather, size << 8, DType::U8),
            input: 0,
            input_bytes: 0,
            output: 0,
            output_bytes: 0,
            in_place: false,
            scalar: 0,
            scalar_is_address: false,
            norm: None,
        };
        let calls: Vec<_> = kibibytes.iter().map(call).collect();
        let share = |Call { signature, .. }| {
            assert_eq!(Signature::from_words(signature.to_words()), Some(signature));
            signature.share.map_or(0, |share| share.0.get())
        };
        with_shares(&calls, 4).map(share).collect()
    }

    #[test]
    fn long_calls_share_by_their_bytes_and_others_take_all() {
        assert_eq!(shares(&[]), []);
        assert_eq!(shares(&[1 << 20]), [0]);
        assert_eq!(shares(&[1023, 1024]), [0, 0]);
        assert_eq!(shares(&[1024, 3072]), [64, 192]);
        assert_eq!(shares(&[0, 4096]), [1, 255]);
        assert_eq!(shares(&[512; 17]), [[28; 9].as_slice(), &[32; 8]].concat());
    }
}
