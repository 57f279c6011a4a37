// Sends and receives. Between two ranks lie several pipes, each a queue of two slots, and a message is
// spread over as many of them as its size is worth. One thread minds each pipe, and the block copies for
// whichever are ready, so no transfer blocks another.
#pragma once

#include "interpreter.h"

namespace unisono {

struct Job {
  u64 addresses[2];
  u64 bytes;
};

class PipeEnd {
 public:
  // Pipes are dealt out over the blocks in the order of the links.
  UNISONO_DEVICE PipeEnd(const Work& work, const Bench& bench) : work_(work), bench_(bench) {
    pipe_ = arch::block_index() + arch::thread_index() * arch::grid_size();
    if (pipe_ >= work.pipes_in_use) return;
    const Link* link = bench.at<Link>(work.links);
    for (; pipe_ >= link->pipes; link++) pipe_ -= link->pipes;
    link_ = *link;
    count_ = arch::load<u64>(UNISONO_FIELD(saved(), PipeState, count));
    if (work.resumes) {
      message_ = u32(arch::load<u64>(UNISONO_FIELD(saved(), PipeState, message)));
      done_ = arch::load<u64>(UNISONO_FIELD(saved(), PipeState, done));
    }
    open_message();
  }

  UNISONO_DEVICE bool is_pending() const { return message_ < link_.message_count; }

  UNISONO_DEVICE bool is_ready() const {
    return is_pending() && arch::load_acquire(incoming(kPipe_counter)) >= awaited();
  }

  // Gives false if the sender's message has another size.
  UNISONO_DEVICE bool prepare(Job& job) const {
    const u32 receiver = link_.sends ? link_.peer : work_.context.rank;
    const u32 row = link_.sends && !crosses() ? work_.context.rank : link_.peer;
    const u64 slots =
        crosses() ? work_.border.pipe_slots[link_.sends] : bench_.arena(receiver) + work_.pipe_slots;
    const u64 slot = slots + ((row * work_.pipes + pipe_) * 2 + count_ % 2) * u64(work_.pipe_slot_bytes);
    const u64 buffer = address_ + done_, left = share_ - done_;
    job = {{link_.sends ? buffer : slot, link_.sends ? slot : buffer},
           left < work_.pipe_slot_bytes ? left : work_.pipe_slot_bytes};
    if (link_.sends) return true;
    const u64 sent = arch::load_relaxed(incoming(kPipe_sizes) + count_ % 2 * 8);
    if (sent != bytes_) fail(work_.context, kSizesDiffer, link_.peer, {bytes_, 0}, {sent, 0});
    return sent == bytes_;
  }

  UNISONO_DEVICE void complete(const Job& job) {
    trace(work_.context.state, kMarkPiece, pipe_, link_.peer, job.bytes, link_.sends);
    if (link_.sends) {
      arch::store_relaxed(outgoing(kPipe_sizes) + count_ % 2 * 8, bytes_);
      if (crosses()) arch::store_relaxed(outgoing(kPipe_lengths) + count_ % 2 * 8, job.bytes);
      arch::store_release(outgoing(kPipe_counter), ++count_);
    } else {
      arch::store_after_reads(outgoing(kPipe_counter), ++count_);
    }
    if (work_.sliced) {
      // Pairs with the fence in `ask_for_bell`: either the peer sees the counter, or this sees its wish.
      arch::fence();
      if (arch::load_relaxed(incoming(kPipe_wish)) == count_) ring_bell(work_, link_.peer);
    }
    done_ += job.bytes;
    if (done_ < share_) return;
    message_++;
    done_ = 0;
    open_message();
  }

  UNISONO_DEVICE void ask_for_bell() const {
    if (!is_pending()) return;
    arch::store_relaxed(outgoing(kPipe_wish), awaited());
    arch::fence();
  }

  UNISONO_DEVICE void report(bool waiting) const {
    if (link_.message_count == 0) return;
    const u64 call[2] = {bytes_, link_.sends ? kAwaitsSend : kAwaitsReceive};
    report_wait(work_.context, link_.peer, waiting && is_pending(), call);
  }

  UNISONO_DEVICE void save() const {
    if (link_.message_count == 0) return;
    arch::store<u64>(UNISONO_FIELD(saved(), PipeState, count), count_);
    arch::store<u64>(UNISONO_FIELD(saved(), PipeState, message), message_);
    arch::store<u64>(UNISONO_FIELD(saved(), PipeState, done), done_);
  }

  static UNISONO_DEVICE void ring_bell(const Work& work, u32 rank) {
    arch::fence();
    arch::store<u32>(work.bells + rank * kCounterBytes, kFlagSet);
  }

 private:
  // A sender may be two slots ahead of its receiver.
  UNISONO_DEVICE u64 awaited() const { return link_.sends ? (count_ < 2 ? 0 : count_ - 1) : count_ + 1; }

  UNISONO_DEVICE u32 end_index(bool sends, u32 peer) const {
    return (2 * peer + sends) * work_.pipes + pipe_;
  }
  UNISONO_DEVICE u64 saved() const {
    return UNISONO_FIELD(work_.context.state, State, pipes) +
           end_index(link_.sends, link_.peer) * sizeof(PipeState);
  }
  UNISONO_DEVICE bool crosses() const { return is_far(work_.border, link_.peer); }
  // Each end polls its own arena, and writes to the other end's. The proxy has both for a far peer.
  UNISONO_DEVICE u64 incoming(u32 field) const {
    const u64 controls =
        crosses() ? work_.border.pipe_controls[0] : work_.context.arena + work_.pipe_controls;
    return controls + end_index(link_.sends, link_.peer) * sizeof(Pipe) + field;
  }
  UNISONO_DEVICE u64 outgoing(u32 field) const {
    if (crosses())
      return work_.border.pipe_controls[1] + end_index(link_.sends, link_.peer) * sizeof(Pipe) + field;
    return bench_.arena(link_.peer) + work_.pipe_controls +
           end_index(!link_.sends, work_.context.rank) * sizeof(Pipe) + field;
  }

  // A very long list of messages does not fit in shared memory.
  UNISONO_DEVICE u64 word(u32 index) const {
    return index < kWorkWords ? bench_.words[index] : arch::load<u64>(work_.queue + 8ull * index);
  }

  // Skips the messages that do not use this pipe. The first pipe carries even an empty one.
  UNISONO_DEVICE void open_message() {
    for (; is_pending(); message_++) {
      const u32 at = link_.messages + message_ * (sizeof(Message) / 8);
      const u64 span = word(at + kMessage_span / 8), start = pipe_ * span;
      bytes_ = word(at + kMessage_bytes / 8);
      if (pipe_ > 0 && start >= bytes_) continue;
      address_ = word(at + kMessage_address / 8) + start;
      share_ = bytes_ - start < span ? bytes_ - start : span;
      return;
    }
  }

  const Work& work_;
  const Bench& bench_;
  Link link_{};
  u32 pipe_, message_ = 0;
  u64 count_ = 0;  // Slots that this end has ever filled or emptied.
  u64 address_ = 0, bytes_ = 0, share_ = 0, done_ = 0;
};

// The last block to leave rings the rank's own bell if nothing is left, so that the stream goes on.
UNISONO_DEVICE void leave_slice(const Work& work, bool unfinished) {
  const u64 address = UNISONO_FIELD(work.context.state, State, blocks_left), vote = 1 | u64(unfinished) << 32;
  const u64 votes = arch::fetch_add(address, vote) + vote;
  if (u32(votes) != arch::grid_size()) return;
  arch::store_relaxed(address, 0);
  if (votes >> 32 == 0) PipeEnd::ring_bell(work, work.context.rank);
}

UNISONO_DEVICE_OUTLINED void run_transfers(const Work& work, const Bench& bench) {
  static UNISONO_SHARED Job jobs[kMostPipeEnds];
  const u32 thread = arch::thread_index();
  const u32 ends = (work.pipes_in_use + arch::grid_size() - 1) / arch::grid_size();
  PipeEnd end(work, bench);
  Patience patience;
  bool reported = work.resumes, asked = false, unfinished;
  while ((unfinished = arch::block_any(end.is_pending()))) {
    const bool ready = end.is_ready();
    if (!arch::block_any(ready)) {
      if (work.may_leave && asked) break;
      if (work.may_leave) end.ask_for_bell();
      asked = true;
      if (!patience.is_time_to_check()) continue;
      if (arch::block_any(thread == 0 && must_give_up(work.context))) break;
      if (end.is_pending()) end.report(true);
      reported = true;
      continue;
    }
    asked = false;
    if (thread < ends) jobs[thread].bytes = 0;
    if (arch::block_any(ready && !end.prepare(jobs[thread]))) break;
    for (u32 i = 0; i < ends; i++) {
      const Move move{jobs[i].addresses, nullptr, 1, 1, jobs[i].bytes};
      if (move.bytes > 0) move_plain(move, {}, {thread, arch::block_size()});
    }
    arch::sync_block();
    if (ready && reported) end.report(false);
    if (ready) end.complete(jobs[thread]);
  }
  end.save();
  if (work.may_leave && end.is_pending()) end.report(true);
  if (work.may_leave && thread == 0) leave_slice(work, unfinished);
}

}  // namespace unisono
