//! How a vector of each element type becomes accumulators, and is rounded back.

use half::{bf16, f16};

use super::arithmetic::Accumulator;
use super::vector::Vector;
use crate::{Element, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, minifloat};

/// Elements that are narrower than their accumulators lie packed at the start of a vector.
pub(super) trait Codec: Element {
    type Accumulator: Accumulator;

    /// How many elements fit in the space of one accumulator.
    const PACKING: usize = size_of::<Self::Accumulator>() / size_of::<Self>();

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        elements
    }

    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators
    }
}

macro_rules! their_own_accumulators {
    ($($element:ty),*) => {$(
        impl Codec for $element {
            type Accumulator = Self;
        }
    )*};
}

their_own_accumulators!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);

impl Codec for f16 {
    type Accumulator = f32;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        elements.widen_f16()
    }

    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators.narrow_f16()
    }
}

impl Codec for bf16 {
    type Accumulator = f32;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        elements.map(|code: u16| u32::from(code) << 16)
    }

    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators.map(minifloat::narrow_bf16).pack_u16()
    }
}

impl Codec for F8E4M3 {
    type Accumulator = f32;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        // Shifted into float16's fields, a value is 2^8 too small.
        let halves = elements.map(|code: i8| {
            let shifted = (i16::from(code) << 7) as u16 & 0xbf80;
            if shifted & 0x3f80 == 0x3f80 { f16::NAN.to_bits() } else { shifted }
        });
        halves.widen_f16().map(|value: f32| value * 256.)
    }

    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators.map(|value: f32| minifloat::E4M3.narrow(value)).pack_u8()
    }
}

impl Codec for F8E5M2 {
    type Accumulator = f32;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        // An e5m2 value is the upper byte of a float16.
        elements.map(|code: u8| u16::from(code) << 8).widen_f16()
    }

    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators.map(|value: f32| minifloat::E5M2.narrow(value)).pack_u8()
    }
}

macro_rules! by_minifloat {
    ($($element:ty => $format:expr),*) => {$(
        impl Codec for $element {
            type Accumulator = f32;

            #[inline(always)]
            fn widen<V: Vector>(elements: V) -> V {
                elements.map(|code: u8| $format.widen(code.into()))
            }

            #[inline(always)]
            fn narrow<V: Vector>(accumulators: V) -> V {
                accumulators.map(|value: f32| $format.narrow(value)).pack_u8()
            }
        }
    )*};
}

by_minifloat!(F8E4M3Fnuz => minifloat::E4M3_FNUZ, F8E5M2Fnuz => minifloat::E5M2_FNUZ);
