// Runs one slice of one collective on one channel, round by round, as its program says.
//
// Each rank keeps a counter at every other of its machine, which says how far it has come on the channel. A
// phase waits for the counters that its program names. A round also waits until every rank has left the round
// before the last, whose staging area it is about to use again.
#pragma once

#include "collectives/header.h"
#include "data/loop.h"
#include "launch/launch.h"
#include "launch/trace.h"
#ifdef UNISONO_MULTICAST
#include "collectives/multicast.h"
#endif

namespace unisono {

// A team's shared memory, and the data loop's job.
struct Scratch {
  static constexpr bool kReduces = true;
  static constexpr Frame kFrame = Frame::kLine;
  Endpoint endpoints[kMostOperands + kRows];
  Move moves[kMostSteps];
  // By place.
  u64 inputs[kMostPlaces], outputs[kMostPlaces], weights[kMostPlaces];
  // That of the elements, and that of their accumulators.
  Arithmetic arithmetics[2];
  const Context* context;
  Signature signature;
  u64 round;

  UNISONO_DEVICE u64 flag(const Endpoint&) const { return round + 1; }
  UNISONO_DEVICE Signature call() const { return signature; }
};

// Thread `p` of the team speaks and listens to place `p`, and its last wave works out the moves meanwhile.
class Slice {
 public:
  UNISONO_DEVICE Slice(const Collectives& work, const u64* words, Scratch& scratch, const Tracer& tracer,
                       const Item& item, u32 call, u32 slice, u32 channel)
      : work_(work),
        context_(work.context),
        words_(words),
        scratch_(scratch),
        tracer_(tracer),
        item_(item),
        call_(call),
        slice_(slice),
        channel_(channel) {}

  // Gives false, in every thread, once the communicator has failed. `meanwhile` runs before the last wait.
  template <class Meanwhile>
  UNISONO_DEVICE bool run(Meanwhile meanwhile) {
    const bool is_sliced = work_.is_sliced;
    if (work_.only_round == 0 && work_.only_phase == 0 && slice_ == 0) send_headers();
    round_ = arch::load<u64>(round_address());
    seen_ = minds_peer() ? arch::load_relaxed(counter_address(context_.arena, team_thread())) : 0;
    if (team_thread() == kTeamThreads / 2) {
      for (u32 i = 0; i < 2; i++) scratch_.arithmetics[i] = arithmetic()[i];
      scratch_.context = &context_;
      scratch_.signature = signature();
    }
    bool is_fine = true;
    tracer_.mark(kMarkItem, channel_, round_, item_.signature[0], item_.signature[1]);

    const Program* program = &item_.staged;
    // The first slice compares the calls for all. The others need the headers only for scalars and addresses.
    bool has_headers = slice_ != 0 && !arithmetic()->weighs;
    // A rank whose own buffers are out of reach knows the outcome, and need not wait.
    if (item_.direct.channels != 0 && item_.views[0] != 0) {
      is_fine = receive_headers();
      if (!team_any(!is_fine || (minds_peer() && scratch_.inputs[team_thread()] == kOutOfReach)))
        program = &item_.direct;
      has_headers = true;
    }
    if (slice_ >= program->channels) return !team_any(!is_fine);
    const bool is_direct = program == &item_.direct;

    UNISONO_NO_UNROLL
    for (u32 number = work_.only_round; number < program->rounds; number++) {
      const Phase* phase = at<Phase>(program->phases);
      UNISONO_NO_UNROLL
      for (u32 index = 0, repeat = 0;; index++) {
        const bool is_last = phase->is_last && repeat + 1 == phase->repeats;
        if (!is_sliced || index == work_.only_phase) {
          if (!has_headers && (index > 0 || is_last || arithmetic()->weighs)) {
            // The first phase of a time-sliced call cannot wait, and so needs only the rank's own scalar.
            is_fine = is_fine && receive_headers(index > 0 || is_last);
            has_headers = index > 0 || is_last;
          }
          if (team_thread() >= kTeamThreads - arch::kWave && (phase->steps > 0 || work_.doorbells != 0))
            prepare(*program, *phase, number, repeat);
          if (is_last) meanwhile();
          is_fine = is_fine && !(is_last && is_direct && minds_peer() && has_peer_failed()) &&
                    await(*program, *phase, index, is_direct);
          if (team_any(!is_fine)) return false;
          if (!move(*phase, index)) return false;
          if (!is_last) signal(*phase, index);
          if (UNISONO_UNLIKELY(is_sliced)) report_meeting(!is_last);
          if (is_sliced && !is_last) return true;
        }
        if (is_last) break;
        if (++repeat == phase->repeats) {
          phase = reinterpret_cast<const Phase*>(operands(*phase) + phase->operands);
          repeat = 0;
        }
      }
      round_++;
      if (minds_peer())
        arch::store_after_reads(counter_address(arena(), context_.place), round_ << kPhaseBits);
      if (is_sliced) break;
    }
    if (team_thread() == 0) arch::store<u64>(round_address(), round_);
    return true;
  }

 private:
  template <class T>
  UNISONO_DEVICE const T* at(u32 word) const {
    return reinterpret_cast<const T*>(words_ + word);
  }
  static UNISONO_DEVICE const Step* steps(const Phase& phase) {
    return reinterpret_cast<const Step*>(&phase + 1);
  }
  static UNISONO_DEVICE const Operand* operands(const Phase& phase) {
    return reinterpret_cast<const Operand*>(steps(phase) + phase.steps);
  }
  UNISONO_DEVICE const Arithmetic* arithmetic() const { return at<Arithmetic>(item_.arithmetic); }
  UNISONO_DEVICE Signature signature() const { return {item_.signature[0], item_.signature[1]}; }
  UNISONO_DEVICE u64 own_weight() const {
    const Arithmetic& own = *arithmetic();
    return own.weighs
               ? weight_of(item_.scalar, item_.scalar_is_address, own.element_bytes, Format(own.format))
               : 0;
  }

  UNISONO_DEVICE bool minds_peer() const {
    return team_thread() < context_.near && team_thread() != context_.place;
  }
  UNISONO_DEVICE bool minds_self() const { return team_thread() == context_.place; }
  UNISONO_DEVICE u64 arena() const { return words_[team_thread()]; }
  UNISONO_DEVICE u64 round_address() const { return context_.state + kState_rounds + 8 * channel_; }
  UNISONO_DEVICE u64 counter_address(u64 arena, u32 sender) const {
    return arena + (work_.counters + (channel_ * context_.near + sender) * kCounterBytes);
  }
  UNISONO_DEVICE u64 counter_after(u32 phases) const { return round_ << kPhaseBits | phases; }
  UNISONO_DEVICE u64 doorbell(u32 field) const {
    return work_.doorbells + channel_ * sizeof(Doorbell) + field;
  }

  UNISONO_DEVICE void send_headers() const {
    if (!minds_peer()) return;
    Header header{signature(), own_weight(), kOutOfReach, 0};
    if (item_.views[0] != 0) {
      header.input = item_.input + words_[item_.views[0] + team_thread()];
      header.output = item_.output + words_[item_.views[1] + team_thread()];
    }
    send_header(context_, arena(), call_, header);
  }

  UNISONO_DEVICE bool receive_headers(bool from_peers = true) const {
    Header header{{}, 0, item_.input, item_.output};
    if (minds_self()) {
      header.weight = own_weight();
    } else if (!from_peers || !minds_peer()) {
      return true;
    } else if (!receive_header<5>(context_, call_, team_thread(), signature(), header)) {
      return false;
    }
    scratch_.inputs[team_thread()] = header.input;
    scratch_.outputs[team_thread()] = header.output;
    scratch_.weights[team_thread()] = header.weight;
    return true;
  }

  // A rank that has failed may overwrite its buffers, so what was read from them counts only if it had not.
  UNISONO_DEVICE bool has_peer_failed() const {
    const u64 failure = arch::load_relaxed(context_.arena + work_.failures + 8 * team_thread());
    if (failure == 0 || (call_ + 1 - failure) % kCallNumbers >= kCallNumbers / 2) return false;
    fail(context_, kPeerFailed, team_thread(), signature(), {});
    return true;
  }

  UNISONO_DEVICE bool await(const Program& program, const Phase& phase, u32 index, bool is_direct) {
    if (UNISONO_UNLIKELY(work_.doorbells != 0) && minds_self())
      return !phase.awaits_proxy || await_proxy(program, index);
    u64 awaited = phase.waits >> team_thread() % kMostPlaces & 1 ? counter_after(index) : 0;
    if (index == 0 && !is_direct && round_ > 0) awaited = (round_ - 1) << kPhaseBits;
    if (!minds_peer() || awaited == 0) return true;
    const u64 address = counter_address(context_.arena, team_thread());
    const auto has_come = [&] { return (seen_ = arch::load_relaxed(address)) >= awaited; };
    if (seen_ < awaited && !await_peer(context_, team_thread(), signature(), has_come)) return false;
    arch::acquire(address);
    return true;
  }

  // The proxy knows which peer is late, and reports that itself.
  UNISONO_DEVICE bool await_proxy(const Program& program, u32 index) const {
    for (Polling polling; arch::load_acquire(doorbell(kDoorbell_ready)) < counter_after(index + 1);) {
      if (polling.is_time_to_check() && must_give_up(context_)) return false;
    }
    UNISONO_NO_UNROLL
    for (u32 place = context_.near; arithmetic()->weighs && place < program.places; place++)
      scratch_.weights[place] = arch::load_relaxed(doorbell(kDoorbell_scalars) + 8 * place);
    return true;
  }

  // Takes the place of the headers for ranks on other machines.
  UNISONO_DEVICE void tell_proxy(const Program& program, u64 offset, u32 length) const {
    arch::store_relaxed(doorbell(kDoorbell_signature), item_.signature[0]);
    arch::store_relaxed(doorbell(kDoorbell_signature) + 8, item_.signature[1]);
    arch::store_relaxed(doorbell(kDoorbell_offset), offset);
    arch::store_relaxed(doorbell(kDoorbell_length), length);
    arch::store_relaxed(doorbell(kDoorbell_scalar), own_weight());
    arch::store_relaxed(doorbell(kDoorbell_call), call_ % kCallNumbers);
    arch::store_relaxed(doorbell(kDoorbell_variant), item_.variant);
    arch::store_relaxed(doorbell(kDoorbell_total), program.total);
    arch::store_relaxed(doorbell(kDoorbell_stride), program.stride);
    arch::store_relaxed(doorbell(kDoorbell_slot_bytes), program.slot_bytes);
    arch::store_release(doorbell(kDoorbell_begun), round_ + 1);
  }

  UNISONO_DEVICE void signal(const Phase& phase, u32 index) const {
    if (UNISONO_UNLIKELY(phase.rings_proxy) && minds_self())
      arch::store_release(doorbell(kDoorbell_done), counter_after(index + 1));
    if (!minds_peer() || !(phase.signals >> team_thread() & 1)) return;
    const u64 address = counter_address(arena(), context_.place), counter = counter_after(index + 1);
    phase.publishes ? arch::store_release(address, counter) : arch::store_after_reads(address, counter);
  }

  // A stream's wait cannot speak for itself.
  UNISONO_DEVICE void report_meeting(bool follows) const {
    if (slice_ != 0 || !minds_peer()) return;
    follows ? report_wait(context_, team_thread(), kInCollective, signature())
            : report_progress(context_, team_thread());
  }

  static UNISONO_DEVICE u32 advanced(u32 index, u32 advance, u32 repeat, u32 modulus) {
    return UNISONO_UNLIKELY(repeat > 0) ? (index + advance * repeat) % modulus : index;
  }

  UNISONO_DEVICE Endpoint resolve(const Program& program, Operand operand, u64 offset, u32 repeat) const {
    const Space space = Space(operand.space);
    Endpoint endpoint{0, 0, operand.sender, operand.is_partial != 0, false, false};
    if (space <= Space::kOutput) {
      const bool is_own = operand.place == context_.place, is_input = space == Space::kInput;
      const u64 own = is_input ? item_.input : item_.output;
      endpoint.address = (is_own ? own : (is_input ? scratch_.inputs : scratch_.outputs)[operand.place]) +
                         offset +
                         advanced(operand.index, operand.advance, repeat, program.parts) * program.stride;
      endpoint.streams = item_.streams;
      return endpoint;
    }
    const u32 area_bytes = work_.area_bytes[program.has_lines];
    endpoint.address = u8(operand.index + operand.advance * repeat) * program.slot_bytes;
    endpoint.is_flagged = program.has_lines;
    if (space == Space::kSlot) {
      endpoint.address += words_[operand.place] +
                          (work_.areas[program.has_lines] + (2 * channel_ + u32(round_ & 1)) * area_bytes);
    } else {
      endpoint.address += space == Space::kInbox ? work_.inbox + channel_ * area_bytes
                                                 : work_.outbox + kOutboxAreas * channel_ * area_bytes;
    }
    return endpoint;
  }

  // One wave calls it.
  UNISONO_DEVICE void prepare(const Program& program, const Phase& phase, u32 number, u32 repeat) const {
    const u32 lane = arch::thread_index() % arch::kWave;
    const u64 within = u64(number) * program.chunk, offset = slice_ * program.span + within;
    const u32 most = program.span - within < program.chunk ? u32(program.span - within) : program.chunk;
    if (UNISONO_UNLIKELY(work_.doorbells != 0) && lane == 0 && repeat == 0 &&
        &phase == at<Phase>(program.phases))
      tell_proxy(program, offset, most);

    if (lane == 0) scratch_.round = round_;
    bool is_ragged = false;
    UNISONO_NO_UNROLL
    for (u32 i = lane; i < phase.operands; i += arch::kWave) {
      const Endpoint endpoint = resolve(program, operands(phase)[i], offset, repeat);
      scratch_.endpoints[i] = endpoint;
      is_ragged |= endpoint.address % 16 != 0;
    }
    arch::sync_wave();
    is_ragged = arch::wave_any(is_ragged);
    UNISONO_NO_UNROLL
    for (u32 i = lane; i < phase.steps; i += arch::kWave) {
      const Step step = steps(phase)[i];
      const u64 start = advanced(step.part, step.advance, repeat, program.parts) * program.stride;
      const u64 end = start + program.stride < program.total ? start + program.stride : program.total;
      const u64 left = start + offset < end ? end - start - offset : 0;
      Move move{left < most ? u32(left) : most, 0, step.first_operand, step.sources, step.destinations};
      move.is_flagged = program.has_lines;
      move.is_ragged = is_ragged;
      move.reduces = step.reduces && item_.reduces;
      move.widens = move.reduces && (step.has_partials || step.sources > kRows) &&
                    arithmetic()[0].format != arithmetic()[1].format;
      lay_out<Frame::kLine>(move, scratch_.endpoints, arithmetic());
      scratch_.moves[i] = move;
    }
  }

  UNISONO_DEVICE bool move(const Phase& phase, u32 index) const {
    if (phase.steps == 0) return true;
    tracer_.mark(kMarkPhase, channel_, index);
    bool is_done = false;
#ifdef UNISONO_MULTICAST
    is_done = steps(phase)->multicasts &&
              run_in_switch(context_, *arithmetic(), scratch_.endpoints[0].address - words_[0],
                            scratch_.moves[0].bytes);
#endif
    if (team_any(!is_done && !run_moves(scratch_, phase.steps))) return false;
    tracer_.mark(kMarkWait, channel_);
    return true;
  }

  const Collectives& work_;
  const Context& context_;
  const u64* words_;
  Scratch& scratch_;
  const Tracer& tracer_;
  const Item& item_;
  const u32 call_, slice_, channel_;
  // The peer's counter, as this thread last saw it.
  u64 round_, seen_;
};

}  // namespace unisono
