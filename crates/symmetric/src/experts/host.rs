//! The host's exchanges: the rounds of `kernels/experts/channel.h` on one channel, with the same results.
//!
//! A `Channel` is made only in [`run`], whose caller vouches for all the arrays that its methods use.

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::bytes_of;
use unisono_bootstrap::Result;
use unisono_gpu::experts::Wait;
use unisono_gpu::experts::layout::{
    AREAS, Call, Fault, Finding, Geometry, Header, Kind, Launch, MOST_BLOCKS, State,
};
use unisono_gpu::one_sided::layout::Atomic;
use unisono_numeric::{DType, bf16};

use super::prepare::{self, canonical, read, widen, write};
use crate::access::SignalUpdate;
use crate::pe::Pe;

const NO_ROW: u64 = u64::MAX;

/// # Safety
/// The call's arrays have the sizes that its shape demands, and nothing else uses them meanwhile.
pub unsafe fn run(pe: &Pe, launch: &Launch) -> Result<()> {
    let (Launch { call, geometry, .. }, explain) = (launch, |finding: Finding| finding.explain(pe.session()));
    let sequence = (launch.state as usize + offset_of!(State, sequence)) as *mut u64;
    // SAFETY: the caller's promise, and only this rank uses its state.
    unsafe {
        match call.signature.kind() {
            Kind::Layout => return prepare::lay_out(call, pe.count).map_err(explain),
            Kind::Route => return prepare::route(call, geometry, pe.count).map_err(explain),
            Kind::Quantize => prepare::quantize(call),
            _ => {
                let (own, ranks, first) = (pe.number, pe.count, *sequence - launch.rounds_ago);
                let channel = Channel {
                    pe,
                    launch,
                    call,
                    geometry,
                    own,
                    ranks,
                    first,
                    tokens: Vec::new(),
                    starts: Vec::new(),
                };
                *sequence += channel.exchange()? as u64 * u64::from(launch.sends);
            }
        }
    }
    Ok(())
}

struct Channel<'a> {
    pe: &'a Pe,
    launch: &'a Launch,
    call: &'a Call,
    geometry: &'a Geometry,
    own: usize,
    ranks: usize,
    /// The number of the call's first round.
    first: u64,
    /// Each rank's.
    tokens: Vec<usize>,
    /// Where each source's rows start in each bin.
    starts: Vec<usize>,
}

/// Element `index` of an array of the call's or of the staging.
fn at<T>(array: u64, index: usize) -> u64 {
    array + (index * size_of::<T>()) as u64
}

impl Channel<'_> {
    /// Gives the number of rounds.
    fn exchange(mut self) -> Result<usize> {
        let (kind, mut rounds, mut round) = (self.call.signature.kind(), 1, 0);
        while round < rounds + self.launch.receives as usize {
            if round > 0 {
                self.peers().try_for_each(|peer| self.wait(round - 1, peer))?;
            }
            if round == 1 {
                self.begin().map_err(|finding| finding.explain(self.pe.session()))?;
                let most = self.tokens.iter().max().filter(|_| kind != Kind::Count);
                rounds = most.map_or(1, |most| most.div_ceil(self.geometry.batch as usize).max(1));
            }
            if round < rounds && self.launch.sends != 0 {
                self.peers().chain([self.own]).try_for_each(|rank| self.send(round, rank))?;
            }
            match kind {
                _ if round == 0 => {}
                Kind::Count => self.receive_counts(),
                Kind::Combine => self.sum(round - 1),
                _ => (0..self.ranks).for_each(|source| self.receive_tokens(round - 1, source)),
            }
            round += 1;
        }
        Ok(rounds)
    }

    fn get<T: Copy>(&self, array: u64, index: usize) -> T {
        self.slice(at::<T>(array, index), 1)[0]
    }

    /// It does nothing to an array that the call leaves out.
    fn set<T>(&self, array: u64, index: usize, value: T) {
        if array != 0 {
            self.slice_mut(at::<T>(array, index), 1)[0] = value;
        }
    }

    fn slice<T>(&self, address: u64, len: usize) -> &[T] {
        // SAFETY: it lies in the call's arrays, or in staging whose round has come and cannot be overwritten yet.
        unsafe { read(address, len) }
    }

    #[expect(clippy::mut_from_ref, reason = "the memory is the call's, not the channel's")]
    fn slice_mut<T>(&self, address: u64, len: usize) -> &mut [T] {
        // SAFETY: it lies in an output of the call, and no other slice of that is in use.
        unsafe { write(address, len) }
    }

    fn put(&self, to: u64, from: u64, bytes: usize, rank: usize) -> Result<()> {
        // SAFETY: the source lies in the call's arrays.
        unsafe { self.pe.put(to as usize, from as *const u8, bytes, None, rank) }
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(|turn| (self.own + turn) % self.ranks)
    }

    fn is_direct(&self, rank: usize) -> bool {
        rank == self.own && self.launch.sends == self.launch.receives
    }

    fn area(&self, round: usize) -> usize {
        (self.first as usize + round) % AREAS
    }

    fn header(&self, round: usize, source: usize) -> u64 {
        at::<Header>(at::<State>(self.launch.state, 1), self.area(round) * MOST_BLOCKS * self.ranks + source)
    }

    fn message(&self, round: usize, source: usize) -> u64 {
        let Geometry { areas, area_bytes, message_bytes, .. } = *self.geometry;
        self.launch.state + areas + self.area(round) as u64 * area_bytes + source as u64 * message_bytes
    }

    fn slot(&self, slots: u64, index: usize) -> u64 {
        slots + index as u64 * u64::from(self.geometry.slot_bytes)
    }

    fn batch(&self, round: usize, tokens: usize) -> Range<usize> {
        let size = self.geometry.batch as usize;
        tokens.min(round * size)..tokens.min((round + 1) * size)
    }

    fn by_expert(&self) -> bool {
        self.call.signature.by_expert != 0
    }

    /// The places that tell `rank` of one of this rank's tokens.
    fn places(&self, rank: usize, token: usize) -> u64 {
        let index = if self.by_expert() { token } else { rank * self.call.tokens as usize + token };
        at::<u64>(
            self.call.routes,
            self.ranks * self.geometry.bins as usize + index * self.geometry.depth as usize,
        )
    }

    /// The rows that a token of `source` has here.
    fn rows(&self, source: usize, token: usize) -> u64 {
        let index = source * self.call.most_tokens as usize + token;
        at::<u64>(self.call.arrivals, 1 + self.ranks + index * self.geometry.depth as usize)
    }

    /// The elements and the side words of a row of the input.
    fn input(&self, row: usize) -> [u64; 2] {
        let side = at::<u32>(self.call.side_input, row * self.call.signature.side_words as usize);
        [at::<u8>(self.call.input, row * self.geometry.row_bytes as usize), side]
    }

    /// The same of a slot.
    fn staged(&self, slot: u64) -> [u64; 2] {
        [slot, slot + u64::from(self.geometry.row_bytes)]
    }

    fn put_row(&self, slot: u64, row: usize, rank: usize) -> Result<()> {
        let ([to, to_side], [from, from_side]) = (self.staged(slot), self.input(row));
        self.put(to, from, self.geometry.row_bytes as usize, rank)?;
        self.put(to_side, from_side, 4 * self.call.signature.side_words as usize, rank)
    }

    fn wait(&self, round: usize, peer: usize) -> Result<()> {
        let (word, mut wait) =
            (self.header(round, peer) as usize + offset_of!(Header, sequence), None::<Wait>);
        while self.pe.load(word, DType::U64)? <= self.first + round as u64 {
            self.pe.give_way()?;
            let wait = wait.get_or_insert_default();
            wait.judge(self.pe.session(), peer, self.call.signature.kind())?;
            wait.pause();
        }
        Ok(())
    }

    fn send(&self, round: usize, rank: usize) -> Result<()> {
        let (call, kind, message) = (self.call, self.call.signature.kind(), self.message(round, self.own));
        match kind {
            Kind::Count => {
                let local = call.signature.experts as usize / self.ranks;
                self.put(message, call.routes, 8 * self.ranks, rank)?;
                self.put(
                    at::<u64>(message, self.ranks),
                    at::<u32>(call.expert_counts, rank * local),
                    4 * local,
                    rank,
                )?;
            }
            Kind::Combine => self.send_rows(round, rank)?,
            _ => self.send_tokens(round, rank)?,
        }
        let dispatch =
            if matches!(kind, Kind::Repeat | Kind::Combine) { self.get(call.arrivals, 0) } else { 0 };
        let header = Header { signature: call.signature, dispatch, tokens: call.tokens.into(), sequence: 0 };
        let (to, bytes) = (self.header(round, self.own) as usize, offset_of!(Header, sequence));
        let signal =
            SignalUpdate { address: to + bytes, op: Atomic::Set, value: self.first + round as u64 + 1 };
        // SAFETY: the source is the header.
        unsafe { self.pe.put(to, bytes_of(&header).as_ptr(), bytes, Some(signal), rank) }
    }

    fn send_tokens(&self, round: usize, rank: usize) -> Result<()> {
        let (call, geometry, message) = (self.call, self.geometry, self.message(round, self.own));
        let (batch, carried) = (self.batch(round, call.tokens as usize), call.signature.carried());
        let (bins, depth, first) = (geometry.bins as usize, geometry.depth as usize, batch.start * carried);
        self.put(message, at::<u64>(call.routes, rank * bins), if round == 0 { 8 * bins } else { 0 }, rank)?;
        self.put(message + geometry.places, self.places(rank, batch.start), 8 * batch.len() * depth, rank)?;
        self.put(
            message + geometry.choices,
            at::<i64>(call.choices, first),
            8 * batch.len() * carried,
            rank,
        )?;
        self.put(
            message + geometry.weights,
            at::<f32>(call.weights, first),
            4 * batch.len() * carried,
            rank,
        )?;
        for (index, token) in batch.enumerate().filter(|_| !self.is_direct(rank)) {
            if self
                .slice::<u64>(self.places(rank, token), depth)
                .iter()
                .any(|place| place >> 48 == rank as u64)
            {
                self.put_row(self.slot(message + geometry.slots, index), token, rank)?;
            }
        }
        Ok(())
    }

    fn send_rows(&self, round: usize, rank: usize) -> Result<()> {
        let batch = self.batch(round, self.get::<u64>(self.call.arrivals, 1 + rank) as usize);
        for (index, token) in batch.enumerate().filter(|_| !self.is_direct(rank)) {
            let rows = self.slice::<u64>(self.rows(rank, token), self.geometry.depth as usize);
            for (column, &row) in rows.iter().enumerate().filter(|(_, row)| **row != NO_ROW) {
                let slot =
                    index * self.geometry.columns as usize + if self.by_expert() { column } else { self.own };
                self.put_row(self.slot(self.message(round, 0), slot), row as usize, rank)?;
            }
        }
        Ok(())
    }

    /// Compares the first round's headers, and in a dispatch works out where each source's rows go.
    fn begin(&mut self) -> Result<(), Finding> {
        let (call, ranks) = (self.call, self.ranks);
        let compared = |rank| self.slice::<u8>(self.header(0, rank), offset_of!(Header, tokens));
        let mut others = (0..ranks).filter(|&rank| compared(rank) != compared(self.own));
        if let Some(other) = others.next() {
            let finding =
                Finding::new(Fault::CallsDiffer, (1 + others.count() as u64) << 32 | other as u64, 0, 0);
            return Err(Finding {
                ours: call.signature,
                theirs: self.get(self.header(0, other), 0),
                ..finding
            });
        }
        let tokens =
            |rank| self.get::<u64>(self.header(0, rank) + offset_of!(Header, tokens) as u64, 0) as usize;
        self.tokens = (0..ranks).map(tokens).collect();
        if matches!(call.signature.kind(), Kind::Count | Kind::Combine) {
            return Ok(());
        }
        if let Some(rank) = self.tokens.iter().position(|&tokens| tokens > call.most_tokens as usize) {
            return Err(Finding::new(
                Fault::TooManyTokens,
                rank as u64,
                self.tokens[rank] as u64,
                call.most_tokens.into(),
            ));
        }
        for bin in 0..self.geometry.bins as usize {
            let mut rows = 0;
            for source in 0..ranks {
                let count: u64 = self.get(self.message(0, source), bin);
                self.set(call.ranges, bin * ranks + source, rows << 32 | count);
                self.starts.push(rows as usize);
                rows += count;
            }
            if rows > call.capacity.into() {
                return Err(Finding::new(Fault::TooManyRows, bin as u64, rows, call.capacity.into()));
            }
            self.set(call.counts, bin, rows as u32);
            let carried = call.signature.carried();
            for unused in rows as usize * carried..call.capacity as usize * carried {
                self.set(call.choices_output, unused, -1i64);
                self.set(call.weights_output, unused, 0f32);
            }
        }
        if call.signature.kind() == Kind::Dispatch {
            self.set(call.arrivals, 0, self.first + 1);
            (0..ranks).for_each(|rank| self.set(call.arrivals, 1 + rank, self.tokens[rank] as u64));
        }
        Ok(())
    }

    fn receive_counts(&self) {
        let (ranks, local) = (self.ranks, self.call.signature.experts as usize / self.ranks);
        let output = self.slice_mut::<u32>(self.call.output, ranks * (1 + ranks + local));
        for (source, words) in output.chunks_mut(1 + ranks + local).enumerate() {
            let message = self.message(0, source);
            words[0] = self.tokens[source] as u32;
            (0..ranks).for_each(|rank| words[1 + rank] = self.get::<u64>(message, rank) as u32);
            words[1 + ranks..].copy_from_slice(self.slice(at::<u64>(message, ranks), local));
        }
    }

    fn receive_tokens(&self, round: usize, source: usize) {
        let (call, geometry, message) = (self.call, self.geometry, self.message(round, source));
        let (depth, row_bytes, capacity) =
            (geometry.depth as usize, geometry.row_bytes as usize, call.capacity as usize);
        let (words, carried) = (call.signature.side_words as usize, call.signature.carried());
        let local = i64::from(call.signature.experts) / self.ranks as i64;
        for (index, token) in self.batch(round, self.tokens[source]).enumerate() {
            let rows = if call.signature.kind() == Kind::Dispatch { self.rows(source, token) } else { 0 };
            let [from, side] = match self.is_direct(source) {
                true => self.input(token),
                false => self.staged(self.slot(message + geometry.slots, index)),
            };
            for column in 0..depth {
                let place: u64 = self.get(message + geometry.places, index * depth + column);
                if place >> 48 != self.own as u64 {
                    self.set(rows, column, NO_ROW);
                    continue;
                }
                let bin = usize::from((place >> 32) as u16);
                let in_bin = self.starts[bin * self.ranks + source] + place as u32 as usize;
                let row = bin * capacity + in_bin;
                self.set(rows, column, row as u64);
                self.set(call.sources, row, token as u32);
                self.slice_mut::<u8>(at::<u8>(call.output, row * row_bytes), row_bytes)
                    .copy_from_slice(self.slice(from, row_bytes));
                for word in 0..words {
                    let to = if self.by_expert() {
                        (bin * words + word) * capacity + in_bin
                    } else {
                        row * words + word
                    };
                    self.set(call.side_output, to, self.get::<u32>(side, word));
                }
                for (from, to) in (index * carried..).zip(row * carried..).take(carried) {
                    let choice = self.get::<i64>(message + geometry.choices, from) - self.own as i64 * local;
                    let is_local = (0..local).contains(&choice);
                    self.set(call.choices_output, to, if is_local { choice } else { -1 });
                    self.set(
                        call.weights_output,
                        to,
                        if is_local { self.get(message + geometry.weights, from) } else { 0u32 },
                    );
                }
            }
        }
    }

    fn sum(&self, round: usize) {
        let (call, columns) = (self.call, self.geometry.columns as usize);
        let (hidden, words) = (call.signature.hidden as usize, call.signature.side_words as usize);
        let mut all = vec![0f32; hidden + words];
        for (index, token) in self.batch(round, call.tokens as usize).enumerate() {
            all.fill(0.0);
            let (sums, side_sums) = all.split_at_mut(hidden);
            let mut add = |row, weight: f32| {
                sums.iter_mut()
                    .zip(self.slice(row, hidden))
                    .for_each(|(sum, &value)| *sum += widen(value) * weight)
            };
            call.biases
                .iter()
                .filter(|&&bias| bias != 0)
                .for_each(|&bias| add(at::<bf16>(bias, token * hidden), 1.0));
            for column in 0..columns {
                let (choice, within) = (token * columns + column, if self.by_expert() { column } else { 0 });
                let rank = (self.get::<u64>(self.places(column, token), within) >> 48) as usize;
                if rank >= self.ranks
                    || (self.by_expert() && call.choices != 0 && self.get::<i64>(call.choices, choice) < 0)
                {
                    continue;
                }
                let [row, side] = match self.get::<u64>(self.rows(self.own, token), within) {
                    _ if !self.is_direct(rank) => {
                        self.staged(self.slot(self.message(round, 0), index * columns + column))
                    }
                    NO_ROW => continue,
                    row => self.input(row as usize),
                };
                add(row, if self.by_expert() { self.get(call.weights, choice) } else { 1.0 });
                side_sums
                    .iter_mut()
                    .zip(self.slice::<f32>(side, words))
                    .for_each(|(sum, value)| *sum += value);
            }
            let output = self.slice_mut(at::<bf16>(call.output, token * hidden), hidden);
            output.iter_mut().zip(sums).for_each(|(to, sum)| *to = bf16::from_f32(canonical(*sum)));
            (0..words).for_each(|word| {
                self.set(call.side_output, token * words + word, canonical(side_sums[word]))
            });
        }
    }
}
