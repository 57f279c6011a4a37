//! Ranks for tests, and calls whose results they can check.

use std::sync::Arc;
use std::time::{Duration, Instant};

use unisono_bootstrap::{Error, ErrorKind, Join, Network, Result, Session, UniqueId};
use unisono_host::Executor;
use unisono_numeric::DType;
use unisono_numeric::exact::{Pattern, Values};
use unisono_plan::{Call, Collective, Policy, Shape, Signature, Transfer};

/// Long enough for a loaded machine; no test should come near it.
pub const DEADLINE: Duration = Duration::from_secs(60);

const GUARD: usize = 64;
const UNTOUCHED: u8 = 0xa5;

pub struct Rank {
    pub rank: usize,
    pub ranks: usize,
    pub session: Arc<Session>,
    pub executor: Executor,
    collectives: u64,
}

impl Rank {
    pub fn join(id: UniqueId, rank: usize, ranks: usize, timeout: Duration) -> Self {
        Self::new(Join { timeout: Some(timeout), ..Join::new(id, rank, ranks) })
    }

    fn new(join: Join) -> Self {
        let session = Arc::new(Session::join(join).unwrap());
        let executor = Executor::new(session.clone(), Policy::default()).unwrap();
        Self { rank: session.rank(), ranks: session.ranks(), executor, session, collectives: 0 }
    }

    /// Makes the call on buffers of its own, and panics if it succeeds with wrong data or writes out of bounds.
    pub fn run(&mut self, case: Case) -> Result<()> {
        self.run_in(case, &mut vec![0; case.room(self.ranks)])
    }

    /// Like [`Self::run`], with the buffers in `memory`.
    pub fn run_in(&mut self, case: Case, memory: &mut [u8]) -> Result<()> {
        let (rank, signature, memory) = (self.rank, case.signature, &mut memory[..case.room(self.ranks)]);
        let shape =
            Shape { collective: signature.collective, ranks: self.ranks, root: signature.root as usize };
        let (part, pattern) = (signature.bytes() as usize, case.pattern(self.ranks));
        let start = GUARD + (case.offset + rank) % 5 * signature.dtype.size();
        let (input_part, output_part) = shape.in_place_parts(rank);
        let (input, output) = match case.in_place {
            true => (start + input_part * part, start + output_part * part),
            false => (start, start + shape.most_parts() * part + GUARD + signature.dtype.size()),
        };
        let input = input..input + shape.input_parts(rank) * part;
        let output = output..output + shape.output_parts(rank) * part;
        memory.fill(UNTOUCHED);
        pattern.input(rank).fill(&mut memory[input.clone()]);
        let before = memory.to_vec();

        let (base, scalar) = (memory.as_mut_ptr() as u64, pattern.scalar(rank));
        let call = Call {
            signature,
            input: base + input.start as u64,
            input_bytes: input.len() as u64,
            output: base + output.start as u64,
            output_bytes: output.len() as u64,
            in_place: case.in_place,
            scalar: if rank % 2 == 0 { scalar } else { &raw const scalar as u64 },
            scalar_is_address: rank % 2 == 1,
            norm: None,
        };
        self.collectives += 1;
        self.session.record(self.collectives, signature.to_words());
        // SAFETY: both buffers lie in `memory`, and the scalar outlives the call.
        let outcome = unsafe { self.executor.run(&[call], &[]) };

        let is_untouched =
            memory[..output.start] == before[..output.start] && memory[output.end..] == before[output.end..];
        assert!(is_untouched, "rank {rank} was written outside its output in {case:?}");
        outcome?;
        for (index, found) in memory[output].chunks(part.max(1)).enumerate() {
            let verdict = expected(pattern, shape, index)
                .skip(shape.part_for(rank) as u64 * signature.count)
                .check(found);
            assert_eq!(
                verdict.wrong, 0,
                "rank {rank} of {}, part {index}: {verdict:?} in {case:?}",
                self.ranks
            );
        }
        Ok(())
    }

    pub fn transfer(&mut self, group: &[Transfer]) -> Result<()> {
        // SAFETY: the tests keep each transfer's buffer alive, and apart from the others.
        unsafe { self.executor.run(&[], group) }
    }

    pub fn meet(&self) {
        self.session.all_gather("meet", &()).unwrap();
    }

    /// Waits for the abort flag without making any call.
    pub fn await_abort_flag(&self) -> Error {
        let began = Instant::now();
        while !self.session.abort_flag().is_raised() {
            assert!(began.elapsed() < DEADLINE, "the abort flag was never raised");
            std::thread::sleep(Duration::from_millis(5));
        }
        self.session.abort_flag().check().unwrap_err()
    }
}

fn expected(pattern: Pattern, shape: Shape, part: usize) -> Values {
    match shape.collective {
        Collective::Broadcast | Collective::Scatter => pattern.input(shape.root),
        collective if collective.reduces() => pattern.reduced(),
        _ => pattern.input(part),
    }
}

/// Runs `body` on a thread for each rank.
pub fn on_ranks(ranks: usize, body: impl Fn(Rank) + Sync) {
    let (id, body) = (UniqueId::new().unwrap(), &body);
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            scope.spawn(move || body(Rank::join(id, rank, ranks, DEADLINE)));
        }
    });
}

/// Like [`on_ranks`], with each rank on the pretended machine that its letter in `layout` names.
pub fn on_machines(layout: &str, body: impl Fn(Rank) + Sync) {
    let (id, ranks) = (UniqueId::new().unwrap(), layout.len());
    let work = |rank: usize| {
        let network = Network { host: Some(layout[rank..=rank].to_owned()), ..Network::default() };
        body(Rank::new(Join { timeout: Some(DEADLINE), network, ..Join::new(id, rank, ranks) }));
    };
    std::thread::scope(|scope| (0..ranks).for_each(|rank| _ = scope.spawn(move || work(rank))));
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub signature: Signature,
    pub in_place: bool,
    /// Shifts the buffers by some elements, and seeds the data.
    pub offset: usize,
    /// Whether the data shows the order of a reduction.
    pub arbitrary: bool,
}

impl Case {
    pub fn new(collective: Collective, count: u64) -> Self {
        let count = if collective == Collective::Barrier { 0 } else { count };
        let signature = Signature::new(collective, count, DType::F32);
        Self { signature, in_place: false, offset: 0, arbitrary: false }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Signature)) -> Self {
        change(&mut self.signature);
        self
    }

    pub fn plan(self, name: &str) -> Self {
        self.with(|signature| signature.variant = Some(name.parse().unwrap()))
    }

    /// The memory that holds both buffers and their guards.
    pub fn room(&self, ranks: usize) -> usize {
        let parts = Shape { collective: self.signature.collective, ranks, root: 0 }.most_parts();
        2 * parts * self.signature.bytes() as usize + 4 * GUARD
    }

    fn pattern(&self, ranks: usize) -> Pattern {
        let (Signature { collective, dtype, op, count, .. }, offset) = (self.signature, self.offset as u64);
        match (collective.reduces(), self.arbitrary) {
            (false, _) => Pattern::bits(dtype, count + offset),
            (true, false) => Pattern::exact(dtype, op, ranks, count + offset),
            (true, true) => Pattern::arbitrary(dtype, op, ranks, count + offset),
        }
    }
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error} lacks one of {words:?}");
}
