// One end of a pipe: an ordered queue of pieces between two ranks, with two of them in flight.
//
// A short message is one piece of packets, in slots that belong to the pair. For a long one the receiver
// offers room: slots that it shares out among the receives of its launch, or its buffer itself. So staging
// shrinks with the peers of a group, and not with the communicator. Between time-sliced processes,
// which cannot wait for each other's words, every piece goes through the pair's slots.
//
// To another machine a pipe is a port of the proxy, which has one piece in flight and is the link's only for
// the launch.
#pragma once

#include "data/loop.h"
#include "launch/trace.h"
#include "transfers/packets.h"

namespace unisono {

// An offer is an address with this bit, or else the slots' offset in the arena above their size.
constexpr u64 kInPlace = 1ull << 63;
constexpr u32 kLongestPiece = 1u << 30;

// A launch's work, of which only the start may be in shared memory.
struct TransferList {
  const Transfers& work;
  const u64* words;
  bool is_long = true;

  UNISONO_DEVICE const Link* links() const { return reinterpret_cast<const Link*>(words); }
  UNISONO_DEVICE u64 field(const Link& link, u32 message, u32 offset) const {
    const u32 index = link.messages + message * (sizeof(Message) / 8) + offset / 8;
    return UNISONO_UNLIKELY(is_long && index >= kWorkWords) ? arch::load<u64>(work.queue + 8ull * index)
                                                            : words[index];
  }
};

class PipeEnd {
 public:
  UNISONO_DEVICE explicit PipeEnd(const TransferList& list)
      : list_(list), work_(list.work), context_(list.work.context) {}

  // Takes up the launch's end `number`, if it has that many.
  UNISONO_DEVICE void open(u32 number, bool resumes) {
    is_open_ = number < work_.ends;
    if (!is_open_) return;
    UNISONO_NO_UNROLL
    for (pipe_ = number, link_ = 0; pipe_ >= link().pipes; link_++) pipe_ -= link().pipes;
    count_ = arch::load<u64>(saved(kPipeState_count));
    if (!is_far()) received_ = arch::load_relaxed(incoming(kPipe_received));
    const u64 message = resumes ? arch::load<u64>(saved(kPipeState_message)) : 0;
    message_ = u32(message);
    open_message();
    saved_stage_ = kUnsaved;
    if (!resumes) return;
    stage_ = saved_stage_ = Stage(message >> 32);
    done_ = arch::load<u64>(saved(kPipeState_done));
    offer_ = arch::load<u64>(saved(kPipeState_offer));
  }

  UNISONO_DEVICE void save() const {
    if (!is_open_ || stage_ == saved_stage_) return;
    arch::store<u64>(saved(kPipeState_count), count_);
    arch::store<u64>(saved(kPipeState_message), message_ | u64(stage_) << 32);
    arch::store<u64>(saved(kPipeState_done), done_);
    arch::store<u64>(saved(kPipeState_offer), offer_);
  }

  UNISONO_DEVICE bool is_pending() const { return is_open_ && message_ < link().message_count; }

  enum class Poll { kIdle, kReady, kFailed };

  // Looks once, and goes as far as it can without moving data.
  UNISONO_DEVICE Poll poll() {
    if (!is_pending()) return Poll::kIdle;
    return is_far() ? poll_port() : link().sends ? poll_sender() : poll_receiver();
  }

  // Runs an end whose only message is packets, if the other end is about as far. The whole team calls it.
  UNISONO_DEVICE Poll run_packets(bool had_failed, const Tracer& tracer) {
    const u64 posted = (link().sends ? outgoing(kPipe_posted) : incoming(kPipe_posted)) + count_ % 2 * 8;
    bool is_ready;
    UNISONO_NO_UNROLL
    for (Polling polling;
         !(is_ready = link().sends ? has_room() : arch::load_relaxed(posted) == posting());) {
      if (polling.is_time_to_check()) break;
    }
    if (team_any(!is_ready || had_failed)) return Poll::kIdle;
    const PacketRun run{address_, pair_slot(), u32(share_), packet_flag(count_ / 2)};
    if (link().sends) {
      if (team_thread() == 0) arch::store_after_reads(posted, posting());
      send_packets(run);
    } else if (team_any(!receive_packets(run, context_, link().place))) {
      return Poll::kFailed;
    }
    if (team_thread() != 0) return Poll::kReady;
    tracer.mark(kMarkPiece, pipe_, link().place, share_, link().sends);
    link().sends ? void(count_++) : acknowledge();
    arch::store<u64>(saved(kPipeState_count), count_);
    return Poll::kReady;
  }

  // Describes the piece that `poll` has found ready, with two endpoints from `first` on.
  UNISONO_DEVICE Move prepare(Endpoint* endpoints, u32 first) const {
    const Endpoint buffer{address_ + done_, 0, 0, false, false, work_.streams != 0};
    const bool is_in_place = stage_ == Stage::kOffered && offer_ & kInPlace;
    const Endpoint slot{is_in_place ? offer_ - kInPlace + done_ : slot_address(),
                        packet_flag(count_ / 2),
                        u8(link().place),
                        false,
                        stage_ == Stage::kPackets,
                        is_in_place && buffer.streams};
    endpoints[first] = link().sends ? buffer : slot;
    endpoints[first + 1] = link().sends ? slot : buffer;
    const bool has_moved = link().sends ? stage_ == Stage::kAsked : is_in_place;
    Move move{has_moved ? 0 : piece_bytes(), 0, u8(first), 1, 1};
    move.is_flagged = slot.is_flagged;
    move.is_ragged = (buffer.address | slot.address) % 16 != 0;
    lay_out<Frame::kPacket>(move, endpoints, nullptr);
    return move;
  }

  // The team has moved that piece.
  UNISONO_DEVICE void complete(const Tracer& tracer) {
    saved_stage_ = kUnsaved;
    if (stage_ == Stage::kRelayed) return ask_port();
    const u32 bytes = piece_bytes();
    Tracer{tracer.state, tracer.team, true}.mark(kMarkPiece, pipe_, link().place, bytes, link().sends);
    if (is_far()) {
      stage_ = Stage::kRelayed;
    } else if (!link().sends) {
      acknowledge();
    } else if (stage_ == Stage::kPackets) {
      count_++;
    } else {
      arch::store_release(outgoing(kPipe_posted) + count_ % 2 * 8, posting());
      count_++;
    }
    if (work_.bells != 0) {
      // Pairs with the fence in `ask_for_bell`: either the peer sees the piece, or this sees its wish.
      arch::fence();
      if (arch::load_relaxed(incoming(kPipe_wish)) == count_) ring_bell(work_, link().place);
    }
    done_ += is_far() ? link().pipes * slot_bytes() : bytes;
    if (done_ < share_) return;
    message_++;
    open_message();
  }

  UNISONO_DEVICE void ask_for_bell() const {
    if (!is_pending()) return;
    arch::store_relaxed(outgoing(kPipe_wish), link().sends ? count_ - 1 : count_ + 1);
    arch::fence();
  }

  UNISONO_DEVICE void report_wait() const {
    if (is_pending())
      unisono::report_wait(context_, link().place, kInTransfer,
                           {bytes_, link().sends ? kAwaitsSend : kAwaitsReceive});
  }
  UNISONO_DEVICE void report_progress() const { unisono::report_progress(context_, link().place); }

  static UNISONO_DEVICE void ring_bell(const Transfers& work, u32 place) {
    arch::fence();
    arch::store<u32>(work.bells + place * kCounterBytes, kFlagSet);
  }

 private:
  UNISONO_DEVICE bool has_room() {
    if (count_ < 2) return true;
    if (received_ < count_ - 1) received_ = arch::load_relaxed(incoming(kPipe_received));
    if (received_ < count_ - 1) return false;
    arch::acquire(incoming(kPipe_received));
    return true;
  }
  UNISONO_DEVICE u64 posting() const { return bytes_ << 16 | u16(count_ + 1); }

  UNISONO_DEVICE Poll poll_sender() {
    if (stage_ != Stage::kAwaitingOffer && !has_room()) return Poll::kIdle;
    if (stage_ == Stage::kPackets || stage_ == Stage::kAnnouncing)
      arch::store_after_reads(outgoing(kPipe_posted) + count_ % 2 * 8, posting());
    if (stage_ == Stage::kAnnouncing) {
      count_++;
      stage_ = Stage::kAwaitingOffer;
    }
    if (stage_ != Stage::kAwaitingOffer) return Poll::kReady;
    const u64 address = incoming(kPipe_offer);
    const Vector size = arch::load_packet(address + 16), offer = arch::load_packet(address);
    // A receiver that expects another size finds that out from the announcement.
    if (!has_arrived(offer, 1) || !has_arrived(size, 1) || data_of(size) != bytes_) return Poll::kIdle;
    arch::acquire(address);
    arch::store_packet(address, {});
    arch::store_packet(address + 16, {});
    offer_ = data_of(offer);
    stage_ = Stage::kOffered;
    // The receiver made its offer after all earlier pieces, so only the announcement is in flight.
    return Poll::kReady;
  }

  UNISONO_DEVICE Poll poll_receiver() {
    if (stage_ == Stage::kOffering) {
      const u64 view = list_.field(link(), message_, kMessage_view);
      const u64 slots = link().slots + 2 * pipe_ * work_.slot_bytes;
      offer_ = view != 0 ? (view + pipe_ * list_.field(link(), message_, kMessage_span)) | kInPlace
                         : slots << 32 | work_.slot_bytes;
      arch::store_packet_after_reads(outgoing(kPipe_offer), make_packet(offer_, 1));
      arch::store_packet(outgoing(kPipe_offer) + 16, make_packet(bytes_, 1));
      stage_ = Stage::kAnnouncing;
    }
    const u64 address = incoming(kPipe_posted) + count_ % 2 * 8, posted = arch::load_relaxed(address);
    if (u16(posted) != u16(count_ + 1)) return Poll::kIdle;
    arch::acquire(address);
    if (posted != posting()) {
      fail(context_, kSizesDiffer, link().place, {bytes_, 0}, {posted >> 16, 0});
      return Poll::kFailed;
    }
    if (stage_ != Stage::kAnnouncing) return Poll::kReady;
    acknowledge();
    stage_ = Stage::kOffered;
    return Poll::kIdle;
  }

  // A sender's piece is ready twice: to be copied to the slot, and when it has left there.
  UNISONO_DEVICE Poll poll_port() {
    if (stage_ == Stage::kRelayed && link().sends) return Poll::kReady;
    if (stage_ == Stage::kRelayed) ask_port();
    if (arch::load_relaxed(port(kPort_answered)) != count_) return Poll::kIdle;
    arch::acquire(port(kPort_answered));
    const u64 sent_bytes = link().sends ? bytes_ : arch::load_relaxed(port(kPort_sent_bytes));
    if (sent_bytes == bytes_) return Poll::kReady;
    fail(context_, kSizesDiffer, link().place, {bytes_, 0}, {sent_bytes, 0});
    return Poll::kFailed;
  }

  UNISONO_DEVICE void ask_port() {
    arch::store_relaxed(port(kPort_place), link().place);
    arch::store_relaxed(port(kPort_sends), link().sends);
    arch::store_relaxed(port(kPort_bytes), bytes_);
    arch::store_relaxed(port(kPort_offset), bytes_ - share_ + done_);
    arch::store_relaxed(port(kPort_length), piece_bytes());
    arch::store_release(port(kPort_asked), ++count_);
    stage_ = Stage::kAsked;
  }

  UNISONO_DEVICE const Link& link() const { return list_.links()[link_]; }
  UNISONO_DEVICE bool is_far() const { return link().arena == 0; }
  UNISONO_DEVICE u32 end_index(bool sends, u32 place) const {
    return (2 * place + sends) * work_.pipes + pipe_;
  }
  UNISONO_DEVICE u32 port_index() const { return link().slots + pipe_; }
  UNISONO_DEVICE u64 port(u32 field) const { return work_.ports + (port_index() * sizeof(Port) + field); }
  UNISONO_DEVICE u64 saved(u32 field) const {
    const u32 index = is_far() ? port_index() : kPorts + end_index(link().sends, link().place);
    return context_.state + (sizeof(State) + index * sizeof(PipeState) + field);
  }
  // Each end polls its own arena, and writes to the other end's.
  UNISONO_DEVICE u64 own_arena() const {
    const u32 place = link().place;
    return work_.direct_senders[place / 32] >> place % 32 & 1 ? work_.gpu_arena : context_.arena;
  }
  UNISONO_DEVICE u64 incoming(u32 field) const {
    return own_arena() + (work_.controls + end_index(link().sends, link().place) * sizeof(Pipe) + field);
  }
  UNISONO_DEVICE u64 outgoing(u32 field) const {
    return link().arena + (work_.controls + end_index(!link().sends, context_.place) * sizeof(Pipe) + field);
  }

  UNISONO_DEVICE u32 slot_bytes() const {
    if (stage_ == Stage::kOffered) return offer_ & kInPlace ? kLongestPiece : u32(offer_);
    return is_far() ? u32(list_.field(link(), message_, kMessage_span)) : work_.pair_slot_bytes;
  }
  UNISONO_DEVICE u32 piece_bytes() const {
    return share_ - done_ < slot_bytes() ? u32(share_ - done_) : slot_bytes();
  }

  UNISONO_DEVICE u64 receivers_arena() const { return link().sends ? link().arena : own_arena(); }
  UNISONO_DEVICE u64 pair_slot() const {
    const u32 sender = link().sends ? context_.place : link().place;
    return receivers_arena() + work_.pair_slots +
           (2 * (sender * work_.pair_pipes + pipe_) + count_ % 2) * work_.pair_slot_bytes;
  }
  UNISONO_DEVICE u64 slot_address() const {
    if (stage_ == Stage::kOffered) return receivers_arena() + (offer_ >> 32) + count_ % 2 * slot_bytes();
    if (!is_far()) return pair_slot();
    return piece_bytes() <= kEagerSlotBytes ? work_.eager_slots + port_index() * kEagerSlotBytes
                                            : work_.port_slots + port_index() * kPortSlotBytes;
  }

  // Any kind of piece may fall in the uses that scrub, so each of them does it for its slot's packets.
  UNISONO_DEVICE void acknowledge() {
    const u32 flag = packet_flag(count_ / 2);
    if (stage_ == Stage::kFixed || pipe_ >= work_.pair_pipes || !UNISONO_UNLIKELY(must_scrub(flag)))
      return arch::store_after_reads(outgoing(kPipe_received), ++count_);
    scrub(pair_slot(), work_.pair_slot_bytes, flag, 0, 1);
    arch::store_release(outgoing(kPipe_received), ++count_);
  }

  // Skips the messages that do not use this pipe. The first pipe carries even an empty one.
  UNISONO_DEVICE void open_message() {
    UNISONO_NO_UNROLL
    for (done_ = 0; is_pending(); message_++) {
      const u64 span = list_.field(link(), message_, kMessage_span), start = pipe_ * span;
      bytes_ = list_.field(link(), message_, kMessage_bytes);
      if (pipe_ > 0 && start >= bytes_) continue;
      address_ = list_.field(link(), message_, kMessage_address) + start;
      share_ = is_far() || bytes_ - start < span ? bytes_ - start : span;
      stage_ = Stage(list_.field(link(), message_, kMessage_format) >> 32);
      return;
    }
  }

  const TransferList& list_;
  const Transfers& work_;
  const Context& context_;
  bool is_open_ = false;
  u32 link_ = 0, pipe_ = 0, message_ = 0;
  // An end changes only with its stage or with a piece, so one that just waits is not saved again.
  static constexpr Stage kUnsaved = Stage(~0u);
  Stage stage_ = Stage::kFixed, saved_stage_ = kUnsaved;
  u64 count_ = 0, received_ = 0, address_ = 0, bytes_ = 0, share_ = 0, done_ = 0, offer_ = 0;
};

}  // namespace unisono
