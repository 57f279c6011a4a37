//! Converts between float32 and the narrow floats, with selects for branches so that it vectorises.

use std::hint::select_unpredictable as select;

/// A float format whose subnormals are all normal in float32.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    bits: u32,
    mantissa_bits: u32,
    bias: u32,
    /// The code of the largest finite value.
    largest: u32,
    has_infinity: bool,
    saturates: bool,
    /// Whether the code that would be -0 is the only NaN.
    is_fnuz: bool,
}

pub(crate) const HALF: Minifloat = Minifloat {
    bits: 16,
    mantissa_bits: 10,
    bias: 15,
    largest: 0x7bff,
    has_infinity: true,
    saturates: false,
    is_fnuz: false,
};
pub(crate) const E4M3: Minifloat = Minifloat {
    bits: 8,
    mantissa_bits: 3,
    bias: 7,
    largest: 0x7e,
    has_infinity: false,
    saturates: true,
    is_fnuz: false,
};
pub(crate) const E5M2: Minifloat = Minifloat {
    bits: 8,
    mantissa_bits: 2,
    bias: 15,
    largest: 0x7b,
    has_infinity: true,
    saturates: true,
    is_fnuz: false,
};
pub(crate) const E4M3_FNUZ: Minifloat = Minifloat { bias: 8, largest: 0x7f, is_fnuz: true, ..E4M3 };
pub(crate) const E5M2_FNUZ: Minifloat = Minifloat { mantissa_bits: 2, bias: 16, ..E4M3_FNUZ };

const INFINITY: u32 = f32::INFINITY.to_bits();
const QUIET: u32 = 1 << 22;

impl Minifloat {
    #[inline(always)]
    pub fn widen(self, code: u32) -> f32 {
        let sign = code & 1 << (self.bits - 1);
        let magnitude = code ^ sign;
        let shifted = magnitude << (23 - self.mantissa_bits);
        let smallest = f32::from_bits((128 - self.bias - self.mantissa_bits) << 23);
        let subnormal = (magnitude as i32 as f32 * smallest).to_bits();
        let normal = shifted + ((127 - self.bias) << 23);
        let special = if self.has_infinity { shifted | INFINITY } else { INFINITY | QUIET };
        let finite = select(magnitude < 1 << self.mantissa_bits, subnormal, normal);
        let is_special = if self.is_fnuz { code == 1 << (self.bits - 1) } else { magnitude > self.largest };
        f32::from_bits(sign << (32 - self.bits) | select(is_special, special, finite))
    }

    /// Rounds to nearest even.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u32 {
        let dropped = 23 - self.mantissa_bits;
        let sign_bit = 1 << (self.bits - 1);
        let magnitude = value.abs().to_bits();
        // Adding a number whose last place is the smallest subnormal makes the adder round.
        let anchor = (128 - self.bias + dropped) << 23;
        let subnormal = (value.abs() + f32::from_bits(anchor)).to_bits().wrapping_sub(anchor);
        let normal = round_off(magnitude.wrapping_sub((127 - self.bias) << 23), dropped);
        let code = select(magnitude < (128 - self.bias) << 23, subnormal, normal);
        let code = code.min(self.largest + u32::from(!self.saturates));
        let sign = value.to_bits() >> (32 - self.bits) & sign_bit;
        if self.is_fnuz {
            return select(value.is_nan(), sign_bit, select(code == 0, 0, sign | code));
        }
        sign | select(value.is_nan(), sign_bit - 1, code)
    }
}

#[inline(always)]
pub(crate) fn narrow_bf16(value: f32) -> u32 {
    select(value.is_nan(), 0x7fff, round_off(value.to_bits(), 16))
}

/// Drops the low bits, rounding to nearest even.
#[inline(always)]
fn round_off(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1).wrapping_add(bits >> dropped & 1) >> dropped
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::{bf16, f16};

    /// Floats on and beside every tie of every narrow format.
    fn ties() -> impl Iterator<Item = f32> {
        (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)))
    }

    #[test]
    fn sixteen_bit_formats_agree_with_the_half_crate() {
        for code in 0..=u16::MAX {
            let (found, expected) = (HALF.widen(code.into()), f16::from_bits(code).to_f32());
            assert!(found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan());
        }
        for value in ties().filter(|value| !value.is_nan()) {
            assert_eq!(HALF.narrow(value), f16::from_f32(value).to_bits().into(), "{value}");
            assert_eq!(narrow_bf16(value), bf16::from_f32(value).to_bits().into(), "{value}");
        }
    }

    #[test]
    fn fp8_has_the_ocp_ranges() {
        assert_eq!([0x01, 0x08, 0x38, 0xfe].map(|code| E4M3.widen(code)), [1. / 512., 1. / 64., 1., -448.]);
        assert!(E4M3.widen(0x7f).is_nan() && E4M3.widen(0xff).is_nan());
        for code in 0..256 {
            assert_eq!(E5M2.widen(code).to_bits(), HALF.widen(code << 8).to_bits());
        }
    }

    #[test]
    fn fnuz_has_its_ranges_one_zero_and_one_nan() {
        assert_eq!(
            [0x01, 0x08, 0x40, 0xff].map(|code| E4M3_FNUZ.widen(code)),
            [1. / 1024., 1. / 128., 1., -240.]
        );
        assert_eq!(
            [0x01, 0x40, 0x7c, 0xff].map(|code| E5M2_FNUZ.widen(code)),
            [1. / 131072., 1., 32768., -57344.]
        );
        for format in [E4M3_FNUZ, E5M2_FNUZ] {
            assert_eq!((0..256).filter(|&code| !format.widen(code).is_finite()).collect::<Vec<_>>(), [0x80]);
            assert_eq!(
                [-0., -1e-9, f32::NAN, -f32::NAN].map(|value| format.narrow(value)),
                [0, 0, 0x80, 0x80]
            );
        }
    }

    #[test]
    fn fp8_rounds_to_nearest_even_and_saturates() {
        for format in [E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ] {
            let negated = |code| if format.is_fnuz && code == 0 { 0 } else { code | 0x80 };
            for code in 0..format.largest {
                let tie = (format.widen(code) + format.widen(code + 1)) / 2.;
                let around = [format.widen(code), tie.next_down(), tie, tie.next_up()];
                let expected = [code, code, code + code % 2, code + 1];
                assert_eq!(around.map(|value| format.narrow(value)), expected);
                assert_eq!(around.map(|value| format.narrow(-value)), expected.map(negated));
            }
            assert_eq!(format.narrow(1e6), format.largest);
            assert_eq!(format.narrow(f32::NEG_INFINITY), format.largest | 0x80);
            assert!(format.widen(format.narrow(f32::NAN)).is_nan());
        }
    }
}
