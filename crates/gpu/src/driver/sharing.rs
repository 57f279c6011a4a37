//! Shares a range of device memory with another process.

use std::ffi::c_void;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use serde::{Deserialize, Serialize};
use unisono_transport::Result;

use super::cuda::{self, call};
use super::memory::{Mapping, Physical};
use super::{Gpu, device_error};

/// What another process needs in order to map a range, beside its file descriptor if it has one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    allocation: Allocation,
    offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Allocation {
    Virtual { bytes: usize },
    Plain { handle: [[u8; 32]; 2] },
}

/// Another process's memory, mapped here until this is dropped.
#[derive(Debug)]
pub struct Imported {
    address: u64,
    _held: Held,
}

#[derive(Debug)]
enum Held {
    Virtual { _mapping: Mapping },
    Plain { gpu: Gpu, start: u64 },
}

impl Imported {
    /// Where the exported address lies in this process.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Held::Plain { gpu, start } = self
            && let Ok(_entered) = gpu.enter_relaxed()
        {
            // SAFETY: the driver counts how often an allocation was opened, and this undoes our turn.
            unsafe { (gpu.api().cuIpcCloseMemHandle)(*start) };
        }
    }
}

impl Gpu {
    /// Prepares a range for [`Gpu::import`], or gives `None` unless it lies in one shareable allocation.
    pub fn export(&self, address: u64, bytes: usize) -> Result<Option<(Export, Option<OwnedFd>)>> {
        let _entered = self.enter_relaxed()?;
        let Some(located) = self.locate(address).filter(|located| located.ordinal.is_some()) else {
            return Ok(None);
        };
        // Unlike `located`, this is the mapped piece of a reservation.
        let (mut start, mut length) = (0, 0);
        // SAFETY: the outputs are live integers.
        let status = unsafe { (self.api().cuMemGetAddressRange_v2)(&mut start, &mut length, address) };
        if status != cuda::SUCCESS || bytes as u64 > start + length as u64 - address {
            return Ok(None);
        }
        let export = |allocation| Export { allocation, offset: address - start };
        if located.plain {
            let mut handle = cuda::IpcHandle(Default::default());
            // SAFETY: the output is a live handle.
            unsafe { call!(self.api(), cuIpcGetMemHandle(&mut handle, start)) }?;
            return Ok(Some((export(Allocation::Plain { handle: handle.0 }), None)));
        }
        let descriptor = self.descriptor_of(start)?;
        Ok(descriptor.map(|descriptor| (export(Allocation::Virtual { bytes: length }), Some(descriptor))))
    }

    pub(super) fn descriptor_of(&self, address: u64) -> Result<Option<OwnedFd>> {
        let (api, mut handle) = (self.api(), 0);
        // SAFETY: the output is a live integer, and the address is only looked up.
        if unsafe { (api.cuMemRetainAllocationHandle)(&mut handle, address as *mut c_void) } != cuda::SUCCESS
        {
            return Ok(None);
        }
        let _retained = Physical { gpu: self, handle };
        let mut properties = cuda::AllocationProperties::default();
        // SAFETY: the output is live, and the handle is retained.
        unsafe { call!(api, cuMemGetAllocationPropertiesFromHandle(&mut properties, handle)) }?;
        let (kind, mut descriptor) = (cuda::HANDLE_POSIX_FILE_DESCRIPTOR, -1);
        if properties.handle_types & kind == 0 {
            return Ok(None);
        }
        // SAFETY: for this kind of handle the driver writes one new descriptor, which the caller owns.
        unsafe {
            call!(api, cuMemExportToShareableHandle(&mut descriptor, handle, kind, 0))?;
            // A program that this process starts must not keep the memory alive.
            libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            Ok(Some(OwnedFd::from_raw_fd(descriptor)))
        }
    }

    /// Maps an exported range for this GPU. A process cannot import its own plain allocations.
    pub fn import(&self, export: &Export, descriptor: Option<OwnedFd>) -> Result<Imported> {
        let _entered = self.enter_relaxed()?;
        let (start, held) = match export.allocation {
            Allocation::Virtual { bytes } => {
                let descriptor = descriptor
                    .ok_or_else(|| device_error("shared GPU memory came without its descriptor"))?;
                let mapping = Mapping::new(&Physical::import(self, descriptor.as_fd())?, bytes)?;
                (mapping.address, Held::Virtual { _mapping: mapping })
            }
            Allocation::Plain { handle } => {
                let (mut start, flags) = (0, cuda::IPC_LAZY_ENABLE_PEER_ACCESS);
                // SAFETY: the output is a live integer, and the driver checks the handle.
                unsafe {
                    call!(self.api(), cuIpcOpenMemHandle_v2(&mut start, cuda::IpcHandle(handle), flags))
                }?;
                (start, Held::Plain { gpu: self.clone(), start })
            }
        };
        Ok(Imported { address: start + export.offset, _held: held })
    }
}
