//! Defines constants, enums and structs once, for Rust and for the C++ header that is printed from them.

/// A type that C++ can spell.
pub(crate) trait Declared {
    fn declare(name: &str) -> String;
}

impl<T: Declared, const N: usize> Declared for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

macro_rules! spelled {
    ($($rust:ty => $c:expr),*) => {$(
        impl $crate::declare::Declared for $rust {
            fn declare(name: &str) -> String {
                format!("{} {name}", $c)
            }
        }
    )*};
}
pub(crate) use spelled;
spelled!(u8 => "u8", u16 => "u16", u32 => "u32", u64 => "u64", i32 => "i32", i64 => "i64", f32 => "float");

/// `MOST_RANKS` is `kMostRanks` in C++.
pub(crate) fn constant_name(name: &str) -> String {
    name.split('_').fold("k".to_owned(), |name, word| name + &word[..1] + &word[1..].to_lowercase())
}

/// Defines the items, and `declarations()`, their C++ text. That has each field's offset too, as `kStruct_field`.
macro_rules! shared {
    (
        type Constant = $number:ty;
        $($(#[doc = $constant_doc:literal])* const $constant:ident = $value:expr;)*
        ---
        $($(#[doc = $doc:literal])* struct $name:ident {
            $($(#[doc = $field_doc:literal])* $field:ident: $type:ty,)*
        })*
        $(
            ---
            $($(#[doc = $enum_doc:literal])* enum $enum:ident {
                $($(#[doc = $variant_doc:literal])* $variant:ident,)*
            })*
        )?
    ) => {
        $($(#[doc = $constant_doc])* pub const $constant: $number = $value;)*
        $(
            $(#[doc = $doc])*
            #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[doc = $field_doc])* pub $field: $type,)* }
            $crate::declare::spelled!($name => stringify!($name));
        )*
        $($(
            $(#[doc = $enum_doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[repr(u32)]
            pub enum $enum { $($(#[doc = $variant_doc])* $variant,)* }

            impl $enum {
                /// The one that has this number in C++.
                #[inline]
                pub fn numbered(number: u32) -> Option<Self> {
                    [$(Self::$variant),*].get(number as usize).copied()
                }
            }
        )*)?

        fn declarations() -> String {
            use $crate::declare::{Declared, constant_name};
            let mut lines = Vec::new();
            $(
                $(lines.push(format!("//{}", $constant_doc));)*
                lines.push(format!("constexpr u32 {} = {};", constant_name(stringify!($constant)), $constant));
            )*
            $($(
                let variants = [$(concat!("k", stringify!($variant))),*].join(", ");
                lines.push(format!("\nenum class {} : u32 {{ {variants} }};", stringify!($enum)));
            )*)?
            $(
                let (name, bytes) = (stringify!($name), size_of::<$name>());
                lines.push(String::new());
                $(lines.push(format!("//{}", $doc));)*
                lines.push(format!("struct alignas({}) {name} {{", bytes.min(8)));
                $(
                    $(lines.push(format!("  //{}", $field_doc));)*
                    lines.push(format!("  {};", <$type>::declare(stringify!($field))));
                )*
                lines.push(format!("}};\nstatic_assert(sizeof({name}) == {bytes});"));
                $(
                    let offset = std::mem::offset_of!($name, $field);
                    lines.push(format!("constexpr u32 k{name}_{} = {offset};", stringify!($field)));
                )*
            )*
            lines.join("\n")
        }
    };
}
pub(crate) use shared;
