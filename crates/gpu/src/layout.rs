//! Everything whose layout the host and the kernels share. The kernels' `layout.h` is printed from here.

use unisono_numeric::{DType, Op};
use unisono_plan::{Place, Protocol};

use crate::shared::shared;

shared! {
    type Constant = u32;
    /// A set of ranks fits in a word.
    const MOST_RANKS = 64;
    const MOST_CHANNELS = 64;
    /// The sources and destinations of one phase.
    const MOST_OPERANDS = 256;
    /// One thread minds each, and one block may get them all.
    const MOST_PIPE_ENDS = 256;
    /// The most ranks that the short cuts serve.
    const PACKET_RANKS = 8;
    /// Work up to this many words travels in the kernel's arguments.
    const INLINE_WORDS = 144;
    /// A block keeps this much of the work in shared memory.
    const WORK_WORDS = 3072;
    /// A channel's outbox is as large as this many staging areas. It holds what one phase sends.
    const OUTBOX_AREAS = 2;
    const GREETING_BYTES = 128;
    const COUNTER_BYTES = 32;
    /// A counter holds its round above these, and in them how many phases have ended.
    const PHASE_BITS = 16;
    /// In words, so that channels do not share a sector.
    const ROUND_SPACING = 4;
    /// How many rounds before each multiple of 2^30 packets are scrubbed.
    const SCRUB_LEAD = 100;

    /// `Item::reach`: peers cannot use the buffers in place.
    const UNREACHABLE = 0;
    /// They can, at the same addresses.
    const BY_ADDRESS = 1;
    /// They can, at the addresses listed in `Item::views`.
    const BY_VIEWS = 2;

    /// `Operand::crosses`: it comes from another machine, and lies in the inbox.
    const INBOUND = 1;
    /// It goes to another machine, and its index is a slot of the outbox.
    const OUTBOUND = 2;

    /// `Status::failure`: `ours` and `theirs` are signatures.
    const CALLS_DIFFER = 1;
    /// They are the sizes of a receive and of its send.
    const SIZES_DIFFER = 2;
    /// These stand in a signature's second word for a transfer, whose size is in the first.
    const AWAITS_SEND = 0xff;
    const AWAITS_RECEIVE = 0xfe;

    /// The length of the ring in which kernels leave their marks, and the kinds of those.
    const TRACE_MARKS = 1 << 16;
    const MARK_LAUNCH = 0;
    /// Its number is the round, and its words are the signature.
    const MARK_ITEM = 1;
    /// Its number is the phase.
    const MARK_PHASE = 2;
    const MARK_WAIT = 3;
    /// Its number is the peer, and its words are the length and whether it was sent.
    const MARK_PIECE = 4;
    const MARK_ABORT = 5;
    const MARK_END = 6;

    /// `Hold::verdict`, which is 0 until the host has decided.
    const VERDICT_GO_ON = 1;
    const VERDICT_TRAP = 2;

    /// The states of a word that a stream waits on. An abort sets both bits.
    const FLAG_CLEAR = 1;
    const FLAG_SET = 2;
    ---
    /// Where one end of a pipe stands.
    struct PipeState {
        count: u64,
        message: u64,
        done: u64,
    }

    /// A rank's own device memory. Its counters let graphs replay.
    struct State {
        failed: u64,
        blocks_left: u64,
        /// The address of the ring of marks, and how many have been left in it.
        trace: u64,
        traced: u64,
        /// The multicast address of the arenas, if they have one.
        multicast: u64,
        padding: [u64; 11],
        rounds: [u64; (MOST_CHANNELS * ROUND_SPACING) as usize],
        /// For each step of a direct short cut, the tiles that have been drawn.
        tickets: [u64; (PACKET_RANKS * ROUND_SPACING) as usize],
        pipes: [PipeState; MOST_PIPE_ENDS as usize],
    }

    /// Pinned host memory through which the host and the kernels tell each other of trouble.
    struct Status {
        abort: u64,
        /// The kind, and the peer in the upper half.
        failure: u64,
        ours: [u64; 2],
        theirs: [u64; 2],
        awaited_call: [u64; 2],
        /// For each peer that a kernel has long been waiting for, a mark that is not 0.
        waits: [u64; MOST_RANKS as usize],
        /// For each peer, set when such a wait ends and cleared by the watcher. Blocks differ in their marks.
        progress: [u64; MOST_RANKS as usize],
    }

    /// Pinned host memory on which a failed kernel waits.
    struct Hold {
        is_held: u64,
        verdict: u64,
    }

    /// What a block did.
    struct Mark {
        /// Counts the marks from 1, and publishes the other fields.
        stamp: u64,
        time: u64,
        /// A byte each for the kind, the channel and the block.
        place: u64,
        number: u64,
        words: [u64; 2],
    }

    /// What the other end of a pipe writes to this one.
    struct Pipe {
        /// The slots that it has filled or emptied.
        counter: u64,
        /// The value of this end's counter at which it wants its bell rung.
        wish: u64,
        /// The size of the message that each slot holds a piece of.
        sizes: [u64; 2],
        /// The length of each piece, which only the proxy needs.
        lengths: [u64; 2],
        padding: [u64; 2],
    }

    /// Pinned host memory through which a channel's block and the proxy take turns.
    struct Gate {
        /// The round that the block has begun. It publishes the three fields after it.
        begun: u64,
        signature: [u64; 2],
        /// How many of the call's rounds came before.
        earlier_rounds: u64,
        scalar: u64,
        /// Counts the phases that the block has left in the outbox.
        done: u64,
        padding: [u64; 9],
        /// Counts the phases that the block may run, and publishes the inbox and each peer's scalar.
        ready: u64,
        scalars: [u64; MOST_RANKS as usize],
    }

    /// Where kernels meet the proxy. Arrays have what comes in, and then what goes out.
    struct Border {
        /// A bit for each rank on another machine.
        far: u64,
        gates: u64,
        inbox: u64,
        outbox: u64,
        pipe_controls: [u64; 2],
        pipe_slots: [u64; 2],
    }

    /// What every kernel knows of its communicator. Arrays are by protocol.
    struct Context {
        state: u64,
        status: u64,
        hold: u64,
        arena: u64,
        rank: u32,
        ranks: u32,
        control_bytes: u32,
        area_bytes: [u32; 3],
        area_start: [u32; 3],
        padding: u32,
    }

    struct Operand {
        place: u8,
        rank: u8,
        index: u8,
        partial: u8,
        sender: u8,
        crosses: u8,
        padding: [u8; 2],
    }

    struct Step {
        first_operand: u16,
        sources: u8,
        destinations: u8,
        part: u8,
        reduces: u8,
        /// Whether the data loop can hold its sources, none of its operands being partial.
        is_plain: u8,
        /// Whether a switch can take the step, which reduces one slot of every rank.
        multicasts: u8,
    }

    /// `steps` and `operands`, like every `u16` position below, count words from the start of the work.
    struct Phase {
        waits: u64,
        signals: u64,
        /// 2^16 over `team_waves`, rounded up.
        team_reciprocal: u32,
        steps: u16,
        operands: u16,
        operand_count: u16,
        step_count: u16,
        teams: u8,
        team_waves: u8,
        publishes: u8,
        /// Whether it waits for the proxy.
        is_gated: u8,
    }

    /// A plan with its geometry.
    struct Program {
        total: u64,
        stride: u64,
        span: u64,
        chunk: u64,
        /// 0 where there is no such plan.
        rounds: u32,
        slot_bytes: u32,
        plane_bytes: u32,
        phases: u16,
        phase_count: u8,
        protocol: u8,
    }

    /// One collective.
    struct Item {
        signature: [u64; 2],
        input: u64,
        output: u64,
        output_bytes: u64,
        scalar: u64,
        /// What fills the place of a missing source in a sum.
        identity: u64,
        staged: Program,
        direct: Program,
        /// What a plain sum of floats is multiplied by.
        scale: f32,
        /// Each rank's addresses for this rank's input and output.
        views: u16,
        channels: u8,
        reach: u8,
        dtype: u8,
        op: u8,
        element_bytes: u8,
        planes: u8,
        reduces: u8,
        is_plain_sum: u8,
        scalar_is_address: u8,
        is_last: u8,
    }

    /// A send or a receive, of which each pipe carries `span` bytes.
    struct Message {
        address: u64,
        bytes: u64,
        span: u64,
    }

    /// All that a group sends to one peer, or receives from it.
    struct Link {
        messages: u32,
        message_count: u32,
        peer: u32,
        pipes: u16,
        sends: u16,
    }

    /// What a direct call needs to know of one peer, and the addresses that it tells it.
    struct Told {
        arena: u64,
        input: u64,
        output: u64,
    }

    /// A direct plan whose steps are all alike, ready for the short cut.
    struct Direct {
        signature: [u64; 2],
        identity: u64,
        /// The length of each step.
        bytes: u64,
        scale: f32,
        /// A bit for each operand that is an input.
        reads: u16,
        dtype: u8,
        element_bytes: u8,
        /// 0 where there is no short cut.
        steps: u8,
        sources: u8,
        destinations: u8,
        /// The logarithm of the threads for each step.
        team_shift: u8,
        waits: u8,
        signals: u8,
        publishes: u8,
        padding: u8,
        /// For each operand, its rank.
        owners: [u8; 2 * PACKET_RANKS as usize],
        /// Its address if it is this rank's own, or else its offset in the buffer.
        offsets: [u64; 2 * PACKET_RANKS as usize],
        told: [Told; PACKET_RANKS as usize],
    }

    /// The argument of `unisono_work`.
    struct Work {
        context: Context,
        direct: Direct,
        /// Where the words are, unless they are in `words`.
        queue: u64,
        /// A word for each block to set once it has no more use for the queue, or 0.
        acknowledgements: u64,
        /// The words on which time-sliced streams wait for their transfers.
        bells: u64,
        word_count: u32,
        items: u32,
        item_count: u32,
        links: u32,
        pipes_in_use: u32,
        pipes: u32,
        pipe_controls: u32,
        pipe_slots: u32,
        pipe_slot_bytes: u32,
        /// A sliced launch runs one phase of one round.
        only_round: u32,
        only_phase: u32,
        sliced: u8,
        /// Whether transfers go on from where an earlier launch left them.
        resumes: u8,
        /// Whether the kernel ends, rather than waits, when no transfer is ready.
        may_leave: u8,
        padding: u8,
        border: Border,
        words: [u64; INLINE_WORDS as usize],
    }

    /// One copy of a packet kernel. Slots are those of the first channel and area, and 0 is nowhere.
    struct Hop {
        from: u64,
        to: u64,
    }

    /// The argument of the packet kernels.
    struct Packets {
        context: Context,
        signature: [u64; 2],
        identity: u64,
        bytes: u32,
        span: u32,
        dtype: u32,
        scale: f32,
        /// Where in a sum the rank's own input stands.
        own_position: u32,
        padding: u32,
        /// From the rank's input to its output.
        own: Hop,
        sends: [Hop; PACKET_RANKS as usize - 1],
        receives: [Hop; PACKET_RANKS as usize],
        arenas: [u64; PACKET_RANKS as usize],
        output: u64,
        output_bytes: u64,
    }

    /// The argument of `unisono_probe` and `unisono_start_trace`.
    struct Probe {
        address: u64,
        value: u64,
    }
}

/// The first round's number. Every job passes the scrub and the wrap-around of 32-bit flags early.
pub const FIRST_ROUND: u64 = (1 << 32) - 2 * SCRUB_LEAD as u64;

/// The text of `layout.h`.
pub fn header() -> String {
    // A kernel knows one encoding of fp8, under the plain names.
    let dtypes = DType::ALL.iter().map(|&dtype| {
        format!("k{dtype:?} = UNISONO_FNUZ_FP8 ? {} : {}", dtype.with_fp8(true) as u8, dtype as u8)
    });
    let ops = Op::ALL.iter().map(|&op| format!("k{op:?} = {}", op as u8));
    let protocols = Protocol::ALL.map(|protocol| format!("k{protocol:?} = {}", protocol as u8));
    let places =
        [Place::Input, Place::Output, Place::Slot].map(|place| format!("k{place:?} = {}", place as u8));
    let names = dtypes.chain(ops).chain(protocols).chain(places).collect::<Vec<_>>().join(", ");
    let shared = declarations();
    format!(
        "#pragma once\n#include \"unisono/arch.h\"\nnamespace unisono {{\nconstexpr u32 {names};\n{shared}\n}}\n"
    )
}
