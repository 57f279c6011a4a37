//! Where the executable's variables and constants lie, however the linker has laid them out.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;

/// The executable's segments, in order of address.
#[derive(Default)]
pub struct Image {
    loaded: Vec<Range<usize>>,
    /// The runs of pages that stay writable once it is loaded.
    pub variables: Vec<Range<usize>>,
}

impl Image {
    pub fn get() -> &'static Self {
        unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, image: *mut c_void) -> c_int {
            // SAFETY: the loader passes a description with its headers, and `image` is the one below.
            unsafe {
                let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
                *image.cast() = Image::of((*info).dlpi_addr as usize, headers);
            }
            // The executable is the first object, and the only one of interest.
            1
        }
        static IMAGE: OnceLock<Image> = OnceLock::new();
        IMAGE.get_or_init(|| {
            let mut image = Self::default();
            // SAFETY: the callback takes its last argument for an `Image`.
            unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut image).cast()) };
            image
        })
    }

    fn of(base: usize, headers: &[libc::Elf64_Phdr]) -> Self {
        let segments = |kind, flags| {
            let chosen = headers.iter().filter(move |it| it.p_type == kind && it.p_flags & flags == flags);
            chosen.map(move |header| {
                let start = base.wrapping_add(header.p_vaddr as usize);
                start..start + header.p_memsz as usize
            })
        };
        let page = rustix::param::page_size();
        let floor = |address: usize| address / page * page;
        // The loader makes these read-only after relocation, and rounds both ends down.
        let sealed =
            segments(libc::PT_GNU_RELRO, 0).next_back().map_or(0..0, |it| floor(it.start)..floor(it.end));
        let mut variables: Vec<Range<usize>> = Vec::new();
        for segment in segments(libc::PT_LOAD, libc::PF_W) {
            let (start, end) = (floor(segment.start), segment.end.next_multiple_of(page));
            for pages in [start..end.min(sealed.start), start.max(sealed.end)..end] {
                match variables.last_mut() {
                    _ if pages.is_empty() => {}
                    Some(last) if pages.start <= last.end => last.end = last.end.max(pages.end),
                    _ => variables.push(pages),
                }
            }
        }
        Self { loaded: segments(libc::PT_LOAD, libc::PF_R).collect(), variables }
    }

    /// Whether a range lies among the constants, which are the same on every PE.
    pub fn is_constant(&self, address: usize, bytes: usize) -> bool {
        let end = address.saturating_add(bytes);
        self.loaded.iter().any(|segment| segment.start <= address && end <= segment.end)
            && self.variables.iter().all(|pages| end <= pages.start || pages.end <= address)
    }
}
