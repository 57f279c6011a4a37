//! Events that wait for their link's user, since another thread may find them.

use crate::link::Event;

/// It allocates nothing once it has grown.
#[derive(Default)]
pub struct Events {
    /// A message stands here without its bytes, beside their length.
    list: Vec<(Event<'static>, usize)>,
    messages: Vec<u8>,
}

impl Events {
    #[inline]
    pub fn push(&mut self, event: Event<'_>) {
        self.list.push(match event {
            Event::Written { peer, word } => (Event::Written { peer, word }, 0),
            Event::Sent { peer, word } => (Event::Sent { peer, word }, 0),
            Event::Message { peer, bytes } => {
                self.messages.extend_from_slice(bytes);
                (Event::Message { peer, bytes: &[] }, bytes.len())
            }
        });
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Says whether there were any.
    #[inline]
    pub fn hand_over(&mut self, each: &mut dyn FnMut(Event<'_>)) -> bool {
        let (any, mut rest) = (!self.is_empty(), &self.messages[..]);
        for (event, length) in self.list.drain(..) {
            let bytes;
            (bytes, rest) = rest.split_at(length);
            each(if let Event::Message { peer, .. } = event {
                Event::Message { peer, bytes }
            } else {
                event
            });
        }
        self.messages.clear();
        any
    }
}
