//! Shares a range of device memory with another process.

use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};
use unisono_bootstrap::{Result, warn};

use super::cuda::memory::{FabricHandle, Mapping, Physical, descriptor_of, fabric_handle_of};
use super::table::{self, IpcHandle, call};
use super::vendor::by_vendor;
use super::{Gpu, Vendor, device_error};

/// What another process needs in order to map a range, beside its file descriptor if it has one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    allocation: Allocation,
    offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Allocation {
    Virtual { bytes: usize },
    Fabric { bytes: usize, handle: FabricHandle },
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
        if let Held::Plain { ref gpu, start } = *self {
            // SAFETY: the driver counts how often an allocation was opened, and this undoes our turn.
            let close = move |gpu: &Gpu| _ = unsafe { (gpu.api().cuIpcCloseMemHandle)(start) };
            by_vendor!(gpu.driver(), release(gpu, close));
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
        let found = unsafe { call!(self.api(), cuMemGetAddressRange_v2(&mut start, &mut length, address)) };
        if found.is_err() || bytes as u64 > start + length as u64 - address {
            return Ok(None);
        }
        let export = |allocation| Export { allocation, offset: address - start };
        if located.plain {
            let mut handle = IpcHandle(Default::default());
            // SAFETY: the output is a live handle.
            match unsafe { call!(self.api(), cuIpcGetMemHandle(&mut handle, start)) } {
                // ROCm has two ways to share, and many kernels allow only one.
                Err(cause) if self.vendor() == Vendor::Hip => {
                    warn!("{cause}; try HSA_ENABLE_IPC_MODE_LEGACY=0, or =1");
                    return Ok(None);
                }
                outcome => outcome?,
            }
            return Ok(Some((export(Allocation::Plain { handle: handle.0 }), None)));
        }
        if self.vendor() != Vendor::Cuda {
            return Ok(None);
        }
        if let Some(descriptor) = descriptor_of(self, start)? {
            return Ok(Some((export(Allocation::Virtual { bytes: length }), Some(descriptor))));
        }
        Ok(fabric_handle_of(self, start)?
            .map(|handle| (export(Allocation::Fabric { bytes: length, handle }), None)))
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
            Allocation::Fabric { bytes, handle } => {
                let mapping = Mapping::new(&Physical::import_from_fabric(self, handle)?, bytes)?;
                (mapping.address, Held::Virtual { _mapping: mapping })
            }
            Allocation::Plain { handle } => {
                let (mut start, flags) = (0, table::IPC_LAZY_ENABLE_PEER_ACCESS);
                // SAFETY: the output is a live integer, and the driver checks the handle.
                unsafe { call!(self.api(), cuIpcOpenMemHandle_v2(&mut start, IpcHandle(handle), flags)) }?;
                (start, Held::Plain { gpu: self.clone(), start })
            }
        };
        Ok(Imported { address: start + export.offset, _held: held })
    }
}
