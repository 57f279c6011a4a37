//! Opens the link that the settings ask for.

use std::sync::Arc;

use super::tcp::Tcp;
use super::{Link, LinkKind};
use crate::{Error, ErrorKind, Result, Session};

impl Session {
    /// A link of the caller's own to all other ranks, those on this machine included.
    ///
    /// This is a control call, like [`all_gather`](Self::all_gather).
    pub fn open_link(self: &Arc<Self>, label: &str) -> Result<Box<dyn Link>> {
        let link: Result<Box<dyn Link>> = match self.link {
            LinkKind::Auto | LinkKind::Tcp => Tcp::open(self, label).map(|tcp| Box::new(tcp) as _),
            LinkKind::Fabric => Err(Error::new(
                ErrorKind::InvalidArgument,
                "this build has no fabric link; set UNISONO_LINK=tcp",
            )),
        };
        link.map_err(|error| self.fail(error))
    }
}
