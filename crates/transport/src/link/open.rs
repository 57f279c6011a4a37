//! Opens the link that the settings ask for.

use std::sync::Arc;

use super::tcp::Tcp;
use super::{Link, LinkKind, fabric};
use crate::{Result, Session};

impl Session {
    /// A link of the caller's own to all other ranks, those on this machine included.
    ///
    /// This is a control call, like [`all_gather`](Self::all_gather).
    pub fn open_link(self: &Arc<Self>, label: &str) -> Result<Box<dyn Link>> {
        let open = || {
            let fabric = match self.link {
                LinkKind::Tcp => None,
                kind => fabric::open(self, label, kind == LinkKind::Fabric)?,
            };
            fabric.map_or_else(|| Tcp::open(self, label).map(|tcp| Box::new(tcp) as _), Ok)
        };
        open().map_err(|error| self.fail(error))
    }
}
