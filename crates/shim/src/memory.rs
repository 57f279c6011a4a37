//! Remembers which shown GPU an allocation is on, and translates the devices that describe memory.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::devices::{amend, current, wrap};
use crate::loader::call;
use crate::numbers::Location;
use crate::view::{CHOSEN, real, shown};

const POINTER_DEVICE_ORDINAL: u32 = 9;

static OWNERS: Mutex<Owners> = Mutex::new(Owners { ranges: BTreeMap::new(), handles: BTreeMap::new() });

struct Owners {
    /// By its start: the end of an allocation, and its GPU.
    ranges: BTreeMap<usize, (usize, i32)>,
    /// The GPUs of physical allocations.
    handles: BTreeMap<u64, i32>,
}

/// `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Allocation([u32; 2], Location, [u64; 2]);

/// `CUmemPoolProps` and `cudaMemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Pool([u32; 2], Location, [u64; 9]);

/// `CUmemAccessDesc` and `cudaMemAccessDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Access(Location, u32);

fn owners() -> MutexGuard<'static, Owners> {
    OWNERS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn note(status: i32, start: impl FnOnce() -> usize, bytes: usize, gpu: impl FnOnce() -> Option<i32>) -> i32 {
    if let Some(gpu) = (status == 0).then(gpu).flatten() {
        let start = start();
        owners().ranges.insert(start, (start + bytes, gpu));
    }
    status
}

/// It comes before the memory is freed, since another thread may then get its address.
fn forget(start: usize, bytes: usize) {
    let ranges = &mut owners().ranges;
    while let Some((&start, _)) = ranges.range(start..start.saturating_add(bytes)).next() {
        ranges.remove(&start);
    }
}

/// The shown GPU of an address that the driver has on this card.
fn owner(address: usize, card: i32) -> i32 {
    let found = owners().ranges.range(..=address).next_back().map(|(_, &range)| range);
    shown(card, found.filter(|&(end, _)| address < end).map_or(CHOSEN.get(), |(_, gpu)| gpu))
}

/// Calls `then` with a changed copy of what `original` points to, or with null.
unsafe fn with_copy<T: Copy>(
    original: *const T,
    change: impl FnOnce(T) -> T,
    then: impl FnOnce(*const T) -> i32,
) -> i32 {
    let copy = unsafe { original.as_ref() }.copied().map(change);
    then(copy.as_ref().map_or(original, |copy| copy))
}

impl Allocation {
    fn on_card(self) -> Self {
        Self(self.0, self.1.map(real), self.2)
    }
}

unsafe fn on_cards(list: *const Access, count: usize) -> Vec<Access> {
    let mut translated = Vec::<Access>::new();
    for Access(place, flags) in (0..count).filter(|_| !list.is_null()).map(|at| unsafe { *list.add(at) }) {
        let place = place.map(real);
        match translated
            .iter_mut()
            .find(|known| place.device().is_some() && known.0.device() == place.device())
        {
            Some(known) => known.1 |= flags,
            None => translated.push(Access(place, flags)),
        }
    }
    translated
}

wrap!([cudaMalloc, cuMemAlloc_v2] (address: *mut usize, bytes: usize) allocate => {
    note(allocate(address, bytes), || unsafe { *address }, bytes, current)
});

wrap!([cudaMallocAsync, cuMemAllocAsync] (address: *mut usize, bytes: usize, stream: usize) allocate => {
    note(allocate(address, bytes, stream), || unsafe { *address }, bytes, current)
});

wrap!([cudaFree, cuMemFree_v2] (address: usize) free => {
    forget(address, 1);
    free(address)
});

wrap!([cudaFreeAsync, cuMemFreeAsync] (address: usize, stream: usize) free => {
    forget(address, 1);
    free(address, stream)
});

wrap!([cuMemCreate] (handle: *mut u64, bytes: usize, properties: *const Allocation, flags: u64) create => unsafe {
    let status = with_copy(properties, Allocation::on_card, |properties| create(handle, bytes, properties, flags));
    if let Some(gpu) = (status == 0).then(|| (*properties).1.device()).flatten() {
        owners().handles.insert(*handle, gpu);
    }
    status
});

wrap!([cuMemRelease] (handle: u64) release => {
    owners().handles.remove(&handle);
    release(handle)
});

wrap!([cuMemMap] (address: usize, bytes: usize, offset: usize, handle: u64, flags: u64) map => {
    note(map(address, bytes, offset, handle, flags), || address, bytes, || owners().handles.get(&handle).copied())
});

wrap!([cuMemUnmap] (address: usize, bytes: usize) unmap => {
    forget(address, bytes);
    unmap(address, bytes)
});

wrap!([cuMemGetAllocationGranularity] (bytes: *mut usize, properties: *const Allocation, option: u32) ask => unsafe {
    with_copy(properties, Allocation::on_card, |properties| ask(bytes, properties, option))
});

wrap!([cuMemGetAllocationPropertiesFromHandle] (properties: *mut Allocation, handle: u64) ask => unsafe {
    let gpu = owners().handles.get(&handle).copied().unwrap_or(CHOSEN.get());
    amend(ask(properties, handle), properties, |found| Allocation(found.0, found.1.map(|card| shown(card, gpu)), found.2))
});

wrap!([cuMemSetAccess] (address: usize, bytes: usize, list: *const Access, count: usize) set => {
    let list = unsafe { on_cards(list, count) };
    set(address, bytes, list.as_ptr(), list.len())
});

wrap!([cudaMemPoolSetAccess, cuMemPoolSetAccess] (pool: usize, list: *const Access, count: usize) set => {
    let list = unsafe { on_cards(list, count) };
    set(pool, list.as_ptr(), list.len())
});

wrap!([cuMemGetAccess] (flags: usize, place: *const Location, address: usize) ask => unsafe {
    with_copy(place, |place| place.map(real), |place| ask(flags, place, address))
});

wrap!([cudaMemPoolGetAccess, cuMemPoolGetAccess] (flags: usize, pool: usize, place: *const Location) ask => unsafe {
    with_copy(place, |place| place.map(real), |place| ask(flags, pool, place))
});

wrap!([cudaMemPoolCreate, cuMemPoolCreate] (pool: usize, properties: *const Pool) create => unsafe {
    with_copy(properties, |asked| Pool(asked.0, asked.1.map(real), asked.2), |properties| create(pool, properties))
});

wrap!([cudaPointerGetAttributes] (attributes: *mut i32, address: usize) ask => unsafe {
    // The device is its second field.
    amend(ask(attributes, address), attributes.wrapping_add(1), |card| owner(address, card))
});

wrap!([cuPointerGetAttribute] (value: *mut i32, attribute: u32, address: usize) ask => unsafe {
    let status = ask(value, attribute, address);
    if attribute == POINTER_DEVICE_ORDINAL { amend(status, value, |card| owner(address, card)) } else { status }
});

wrap!([cuPointerGetAttributes] (count: u32, attributes: *const u32, values: *const *mut i32, address: usize) ask => unsafe {
    let status = ask(count, attributes, values, address);
    let wanted = (0..count as usize).filter(|&at| status == 0 && *attributes.add(at) == POINTER_DEVICE_ORDINAL);
    wanted.fold(status, |status, at| amend(status, *values.add(at), |card| owner(address, card)))
});
