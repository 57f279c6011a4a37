//! The Rust type behind each name in the table of types.
#![allow(non_camel_case_types)]

use std::ffi::c_char;

use unisono::shmem::raw::{Prefix, Team};
use unisono::{Element, Op, Result};

pub type char = c_char;
pub use {f32 as float, f64 as double};
pub use {i8 as schar, i8 as int8, u8 as uchar, u8 as uint8};
pub use {i16 as short, i16 as int16, u16 as ushort, u16 as uint16};
pub use {i32 as int, i32 as int32, u32 as uint, u32 as uint32};
pub use {i64 as long, i64 as longlong, i64 as int64, i64 as ptrdiff};
pub use {u64 as ulong, u64 as ulonglong, u64 as uint64, u64 as size};
pub type complexf = Complex<f32>;
pub type complexd = Complex<f64>;

const _: () = assert!(size_of::<std::ffi::c_long>() == 8 && size_of::<usize>() == 8);

#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct longdouble([u8; 16]);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Complex<T>(T, T);

/// A type that has reductions and sums over prefixes.
pub trait Reduced: Copy + Default {
    /// Only the operators that OpenSHMEM gives the type are asked for.
    fn combine(self, other: Self, op: Op) -> Self;

    /// # Safety
    /// Both buffers hold `count` elements.
    unsafe fn reduce(team: &Team, to: *mut Self, from: *const Self, count: usize, op: Op) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { team.fold(to, from, count, Prefix::All, |left, right| left.combine(right, op)) }
    }
}

/// The plans reduce these, so only their scans combine elements here.
macro_rules! planned {
    ($sum:path: $($type:ty),*) => {$(
        impl Reduced for $type {
            fn combine(self, other: Self, op: Op) -> Self {
                debug_assert_eq!(op, Op::Sum);
                $sum(self, other)
            }

            unsafe fn reduce(team: &Team, to: *mut Self, from: *const Self, count: usize, op: Op) -> Result<()> {
                // SAFETY: the caller's promise.
                unsafe { team.reduce(to.cast(), from.cast(), count, Self::DTYPE, op) }
            }
        }
    )*};
}
planned!(Self::wrapping_add: i8, u8, i16, u16, i32, u32, i64, u64);
planned!(std::ops::Add::add: f32, f64);

macro_rules! complex {
    ($($part:ty),*) => {$(
        impl Reduced for Complex<$part> {
            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum => Self(self.0 + other.0, self.1 + other.1),
                    _ => Self(self.0 * other.0 - self.1 * other.1, self.0 * other.1 + self.1 * other.0),
                }
            }
        }
    )*};
}
complex!(f32, f64);

unsafe extern "C" {
    safe fn unisono_long_double_sum(left: &mut longdouble, right: &longdouble);
    safe fn unisono_long_double_product(left: &mut longdouble, right: &longdouble);
    safe fn unisono_long_double_min(left: &mut longdouble, right: &longdouble);
    safe fn unisono_long_double_max(left: &mut longdouble, right: &longdouble);
}

impl Reduced for longdouble {
    fn combine(mut self, other: Self, op: Op) -> Self {
        match op {
            Op::Sum => unisono_long_double_sum(&mut self, &other),
            Op::Product => unisono_long_double_product(&mut self, &other),
            Op::Min => unisono_long_double_min(&mut self, &other),
            _ => unisono_long_double_max(&mut self, &other),
        }
        self
    }
}
