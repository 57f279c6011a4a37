//! Opens libfabric at run time, and asks it which providers and cards can serve the link.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::DirEntry;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;
use unisono_bootstrap::tcp::admits;
use unisono_bootstrap::{Error, ErrorKind, Result};
use unisono_pci::{Device, site};

use super::abi::*;
use crate::cards::Card;

/// The versions of the interface that are asked for. EFA writes by RDMA from 1.18 on.
const OLDEST_VERSION: u32 = 1 << 16 | 11;
const NEWEST_VERSION: u32 = 1 << 16 | 18;

/// More than the link ever posts. Providers set memory aside for far more by default.
const QUEUE_DEPTH: usize = 128;

/// The providers for InfiniBand and RoCE, for EFA, and for Slingshot.
const HARDWARE: [&str; 3] = ["verbs", "efa", "cxi"];

pub struct Api {
    version: u32,
    getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    _library: Library,
}

/// One provider on one card.
pub struct Offer {
    pub api: &'static Api,
    pub info: *mut fi_info,
}

// SAFETY: the description is this value's own copy.
unsafe impl Send for Offer {}

/// Whether the kernel knows an RDMA card that may be used. Loading libfabric takes long, and some builds install signal handlers.
pub fn has_card() -> bool {
    let cards = |class| std::fs::read_dir(class).into_iter().flatten().flatten();
    let is_efa = |card: &DirEntry| {
        card.path().join("device/driver").read_link().is_ok_and(|driver| driver.ends_with("efa"))
    };
    cards("/sys/class/cxi").next().is_some()
        || cards("/sys/class/infiniband")
            .any(|card| is_efa(&card) || admits_verbs(&card.file_name().to_string_lossy()))
}

/// Whether NCCL's variables let it use an InfiniBand or RoCE card. They may name its ports too.
fn admits_verbs(card: &str) -> bool {
    let filter = site::variable("NCCL_IB_HCA").unwrap_or_default();
    let cards: Vec<_> = filter.split(',').filter_map(|entry| entry.split(':').next()).collect();
    site::number("NCCL_IB_DISABLE").unwrap_or(0) == 0 && admits(&cards.join(","), card)
}

/// What this machine offers, best first, with each card once for each provider and network.
pub fn offers() -> Result<Vec<Offer>> {
    let api = Api::open()?;
    let mut with_gpus = api.query(true);
    let mut offers: Vec<Offer> = Vec::new();
    for offer in api.query(false).into_iter().filter(Offer::is_admitted) {
        let is_same = |other: &Offer| (other.name(), other.network()) == (offer.name(), offer.network());
        // A link-local address means nothing to a peer without this machine's number for the interface.
        if !offers.iter().any(is_same) && !offer.network().starts_with("fe80:") {
            let better = with_gpus.iter().position(is_same);
            offers.push(better.map_or(offer, |index| with_gpus.remove(index)));
        }
    }
    Ok(offers)
}

impl Api {
    fn open() -> Result<&'static Self> {
        static API: OnceLock<Result<Api, libloading::Error>> = OnceLock::new();
        // SAFETY: loading libfabric has no precondition, the signatures are its own, and the table keeps it loaded.
        let load = || unsafe {
            let library = Library::new("libfabric.so.1")?;
            let version = library.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?();
            // On old kernels EFA's provider would end a process that forks, as a data loader does. It takes this
            // only from the environment, where AWS's plugin for NCCL puts it too.
            let fork_safety = if version >= 1 << 16 | 13 { "FI_EFA_FORK_SAFE" } else { "RDMAV_FORK_SAFE" };
            if std::env::var_os(fork_safety).is_none() {
                std::env::set_var(fork_safety, "1");
            }
            Ok(Api {
                version: version.clamp(OLDEST_VERSION, NEWEST_VERSION),
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                strerror: *library.get(b"fi_strerror")?,
                fabric: *library.get(b"fi_fabric")?,
                _library: library,
            })
        };
        API.get_or_init(load).as_ref().map_err(|cause| {
            Error::new(
                ErrorKind::System,
                format!("libfabric was not found ({cause}); install version 1.11 or later"),
            )
        })
    }

    /// The hints name every mode that the link can work in. A provider clears those that it does not need.
    fn query(&'static self, with_gpus: bool) -> Vec<Offer> {
        let (mut list, mut offers) = (null_mut(), Vec::new());
        // SAFETY: the library allocates the hints with all their parts, and each list is freed once.
        unsafe {
            let Some(hints) = (self.dupinfo)(null()).as_mut() else { return offers };
            hints.caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE | FI_REMOTE_COMM;
            hints.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
            (*hints.ep_attr).r#type = FI_EP_RDM;
            (*hints.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
            ((*hints.tx_attr).size, (*hints.rx_attr).size) = (QUEUE_DEPTH, QUEUE_DEPTH);
            let domain = &mut *hints.domain_attr;
            (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            if with_gpus {
                hints.caps |= FI_HMEM;
                domain.mr_mode |= FI_MR_HMEM;
            }
            if (self.getinfo)(self.version, null(), null(), 0, hints, &mut list) == 0 {
                let all = std::iter::successors(list.as_ref(), |info| info.next.as_ref());
                let copies = all.map(|info| (self.dupinfo)(info)).filter(|info| !info.is_null());
                offers.extend(copies.map(|info| Offer { api: self, info }));
                (self.freeinfo)(list);
            }
            (self.freeinfo)(hints);
        }
        offers
    }

    pub fn has_cuda_option(&self) -> bool {
        self.version >= 1 << 16 | 18
    }

    /// Passes on a count, and turns a negative status into an error.
    pub fn check(&self, function: &str, status: isize) -> Result<usize> {
        usize::try_from(status).map_err(|_| self.error(function, -status as c_int))
    }

    #[cold]
    pub fn error(&self, function: &str, code: c_int) -> Error {
        // SAFETY: the library has a static text for every code.
        let cause = unsafe { text((self.strerror)(code)) };
        let advice = if code == libc::ENOMEM { "; see the limit on locked memory, `ulimit -l`" } else { "" };
        Error::new(ErrorKind::System, format!("libfabric's {function} failed: {cause}{advice}"))
    }
}

impl Offer {
    pub fn info(&self) -> &fi_info {
        // SAFETY: it lives until the drop.
        unsafe { &*self.info }
    }

    pub fn domain(&self) -> &fi_domain_attr {
        // SAFETY: a description has all its parts.
        unsafe { &*self.info().domain_attr }
    }

    /// Such as "verbs;ofi_rxm".
    pub fn provider(&self) -> String {
        // SAFETY: a description has all its parts.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    fn network(&self) -> String {
        // SAFETY: a description has all its parts.
        unsafe { text((*self.info().fabric_attr).name) }
    }

    /// What two ranks must have in common. EFA's provider has two that do not mix, as its `efa` and `efa-direct` fabrics.
    pub fn protocol(&self) -> String {
        Some(self.provider()).filter(|provider| provider != "efa").unwrap_or_else(|| self.network())
    }

    fn card_name(&self) -> String {
        // SAFETY: the name is the description's.
        unsafe { text(self.domain().name) }
    }

    /// Such as "verbs;ofi_rxm on mlx5_0".
    pub fn name(&self) -> String {
        format!("{} on {}", self.protocol(), self.card_name())
    }

    pub fn card(&self) -> Card {
        // SAFETY: each part of a description is there or null.
        let (bus, link) = unsafe {
            self.info()
                .nic
                .as_ref()
                .map_or((None, None), |nic| (nic.bus_attr.as_ref(), nic.link_attr.as_ref()))
        };
        let on_bus = bus.filter(|bus| bus.bus_type == FI_BUS_PCI).and_then(|fi_bus_attr { attr, .. }| {
            Device::at(&format!(
                "{:x}:{:x}:{:x}.{:x}",
                attr.domain_id, attr.bus_id, attr.device_id, attr.function_id
            ))
        });
        let by_name = || Device::behind(format!("/sys/class/infiniband/{}", self.kernel_name()));
        Card { device: on_bus.or_else(by_name), speed: link.map_or(0, |link| link.speed as u64) }
    }

    /// Providers add the kind of endpoint to the card's name, as in "mlx5_0-dgram".
    fn kernel_name(&self) -> String {
        let name = self.card_name();
        ["-dgram", "-dgrm", "-rdm", "-xrc"]
            .iter()
            .find_map(|kind| name.strip_suffix(kind))
            .unwrap_or(&name)
            .to_owned()
    }

    fn is_admitted(&self) -> bool {
        !self.provider().starts_with("verbs") || admits_verbs(&self.kernel_name())
    }

    pub fn is_hardware(&self) -> bool {
        is_hardware(&self.provider())
    }

    /// Whether a write can bring 32 bits to its target's queue. Slingshot's provider counts those of messages.
    pub fn writes_carry_data(&self) -> bool {
        self.domain().cq_data_size >= size_of::<u32>() && self.provider() != "cxi"
    }
}

/// `ofi_rxd` makes reliable transfers out of datagrams, in software.
fn is_hardware(provider: &str) -> bool {
    provider.split(';').next().is_some_and(|core| HARDWARE.contains(&core)) && !provider.ends_with(";ofi_rxd")
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: the library allocated it, and it is not used again.
        unsafe { (self.api.freeinfo)(self.info) }
    }
}

/// # Safety
/// The pointer is null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn software_layers_are_no_hardware() {
        let providers = ["verbs;ofi_rxm", "efa", "cxi", "verbs;ofi_rxd", "efa;ofi_rxd", "tcp;ofi_rxm"];
        assert_eq!(providers.map(super::is_hardware), [true, true, true, false, false, false]);
    }
}
