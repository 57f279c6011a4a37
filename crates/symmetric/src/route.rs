//! Where a one-sided call goes, and when it is complete.

/// A call's target, and how the call completes if that is on another machine. A PE's number makes the usual one.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The target.
    pub pe: usize,
    /// Any number, by which [`Pe::quiet_context`](crate::Pe::quiet_context) knows the call. Usually 0.
    pub context: usize,
    /// Unless it is set, as usual, a transfer uses its local side until its context is quiet.
    pub is_blocking: bool,
}

impl From<usize> for Route {
    #[inline]
    fn from(pe: usize) -> Self {
        Self { pe, context: 0, is_blocking: true }
    }
}
