//! Opens the link that the settings ask for.

use std::sync::Arc;

use super::tcp::Tcp;
use super::{Link, LinkKind, fabric};
use unisono_bootstrap::{Result, Session};

/// A link of the caller's own to all other ranks, those on this machine included.
///
/// This is a control call, like [`Session::all_gather`].
pub fn open_link(session: &Arc<Session>, label: &str) -> Result<Box<dyn Link>> {
    let open = || {
        let fabric = match session.link_kind() {
            LinkKind::Tcp => None,
            kind => fabric::open(session, label, kind == LinkKind::Fabric)?,
        };
        fabric.map_or_else(|| Tcp::open(session, label).map(|tcp| Box::new(tcp) as _), Ok)
    };
    open().map_err(|error| session.fail(error))
}
