//! Keeps a communicator's launches in order, whichever streams they are on.

use unisono_transport::{Error, ErrorKind, Result};

use crate::driver::{Capture, Event, Gpu, Stream};

/// The last launch of one timeline: eager work, or one capture.
struct Latest {
    event: Event,
    /// The capture's id, if any, and the stream.
    place: Option<(Option<u64>, Stream)>,
}

pub struct Ordering {
    gpu: Gpu,
    eager: Latest,
    captured: Latest,
    joining: Event,
}

impl Ordering {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let latest = || Ok(Latest { event: Event::new(gpu)?, place: None });
        Ok(Self { gpu: gpu.clone(), eager: latest()?, captured: latest()?, joining: Event::new(gpu)? })
    }

    /// The capture that all the streams are in, if any.
    pub fn capture(&self, streams: &[Stream]) -> Result<Option<Capture>> {
        let capture = self.gpu.capture(streams[0])?;
        for &stream in &streams[1..] {
            if self.gpu.capture(stream)?.map(|other| other.id) != capture.as_ref().map(|first| first.id) {
                let message = "the streams of a group must all be in one capture, or in none";
                return Err(Error::new(ErrorKind::InvalidUsage, message));
            }
        }
        Ok(capture)
    }

    fn latest(&mut self, capture: Option<u64>) -> &mut Latest {
        if capture.is_some() { &mut self.captured } else { &mut self.eager }
    }

    /// Makes the first stream wait for the others, and for the previous launch. Says whether this is the
    /// first launch of its timeline.
    pub fn before(&mut self, streams: &[Stream], capture: Option<u64>) -> Result<bool> {
        for &stream in streams.iter().filter(|&&stream| stream != streams[0]) {
            self.joining.record(stream)?;
            self.joining.hold(streams[0])?;
        }
        let latest = self.latest(capture);
        let Some((_, stream)) = latest.place.filter(|&(timeline, _)| timeline == capture) else {
            return Ok(true);
        };
        if stream != streams[0] || stream.is_per_thread() {
            latest.event.hold(streams[0])?;
        }
        Ok(false)
    }

    /// Makes the other streams wait for what was launched on the first.
    pub fn after(&mut self, streams: &[Stream], capture: Option<u64>) -> Result<()> {
        let latest = self.latest(capture);
        latest.event.record(streams[0])?;
        latest.place = Some((capture, streams[0]));
        streams
            .iter()
            .filter(|&&stream| stream != streams[0])
            .try_for_each(|&stream| latest.event.hold(stream))
    }

    pub fn drain(&self) -> Result<()> {
        self.eager.event.synchronize()
    }
}
