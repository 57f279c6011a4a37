//! Where GPUs and network cards sit in a machine, as sysfs says, and how far apart a site lets them work together.
#![forbid(unsafe_code)]

mod device;
mod distance;
pub mod site;

pub use device::Device;
pub use distance::Distance;
