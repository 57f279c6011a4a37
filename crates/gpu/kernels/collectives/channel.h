// Runs one slice of one collective on one channel, round by round, as its program says.
//
// Each rank keeps a counter at every other of its machine, which says how far it has come on the channel. A
// phase waits for the counters that its program names. A round also waits until every rank has left the round
// before the last, whose staging area it is about to use again.
#pragma once

#include "collectives/header.h"
#include "collectives/movers.h"
#include "launch/launch.h"
#include "launch/trace.h"

namespace unisono {

// A team's control wave runs it. Lane `p` speaks and listens to place `p`.
class Slice {
 public:
  // `history` is the channel's word of `State::rounds`.
  UNISONO_DEVICE Slice(const Collectives& work, const u64* words, Scratch& scratch, const Tracer& tracer,
                       const Item& item, u32 call, u32 slice, u32 channel, u64& history)
      : work_(work),
        context_(work.context),
        words_(words),
        scratch_(scratch),
        tracer_(tracer),
        item_(item),
        call_(call),
        slice_(slice),
        channel_(channel),
        history_(history),
        round_(history >> 1),
        is_area_free_(history & 1) {}

  // Gives false, in every lane, once the communicator has failed. `meanwhile` runs beside the first moves.
  template <class Meanwhile>
  UNISONO_DEVICE bool run(Meanwhile meanwhile) {
    const bool is_sliced = work_.is_sliced;
    const u64 weight = own_weight();
    if (work_.only_round == 0 && work_.only_phase == 0 && slice_ == 0) send_headers(weight);
    open(weight);

    const Program* program = &item_.staged;
    // The first slice compares the calls for all. The others need the headers only for scalars and addresses.
    bool has_headers = slice_ != 0 && !arithmetic()->weighs;
    // A rank whose own buffers are out of reach knows the outcome, and need not wait.
    if (item_.direct.channels != 0 && item_.views[0] != 0) {
      bool are_in_reach = true;
      if (!receive_headers(are_in_reach)) return false;
      if (!arch::wave_any(!are_in_reach)) program = &item_.direct;
      has_headers = true;
    }
    if (slice_ >= program->channels) return true;
    const bool is_direct = program == &item_.direct;

    UNISONO_NO_UNROLL
    for (u32 number = work_.only_round; number < program->rounds; number++) {
      const Phase* phase = at<Phase>(program->phases);
      UNISONO_NO_UNROLL
      for (u32 index = 0, repeat = 0;; index++) {
        const bool is_last = phase->is_last && repeat + 1 == phase->repeats;
        if (!is_sliced || index == work_.only_phase) {
          const u32 steps = phase->steps;
          bool unused;
          if (UNISONO_UNLIKELY(is_sliced) && !has_headers && index > 0) {
            if (!receive_headers(unused)) return false;
            has_headers = true;
          }
          if (steps > 0 || work_.doorbells != 0) prepare(*program, *phase, number, repeat);
          if (!await(*program, *phase, index, is_direct, is_last)) return false;
          if (steps > 0) start(steps, index);
          // The first phase uses nothing of a peer's. In a time-sliced call it cannot wait, unless it is the
          // last.
          bool is_fine = has_headers || (is_sliced && !is_last) || receive_headers(unused);
          has_headers = true;
          meanwhile();
          if (steps > 0) is_fine = finish(is_fine);
          if (!is_fine) return false;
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
      is_area_free_ = program->hears_all;
      each_peer([&](u32 place) {
        arch::store_after_reads(counter_address(words_[place], context_.place), round_ << kPhaseBits);
      });
      if (is_sliced) break;
    }
    arch::sync_wave();
    if (lane() == 0) {
      history_ = round_ << 1 | is_area_free_;
      arch::store_relaxed(context_.state + kState_rounds + 8 * channel_, history_);
    }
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

  static UNISONO_DEVICE u32 lane() { return arch::thread_index() % arch::kWave; }
  template <class Work>
  UNISONO_DEVICE void each_peer(Work work) const {
    UNISONO_NO_UNROLL
    for (u32 place = lane(); place < context_.near; place += arch::kWave) {
      if (place != context_.place) work(place);
    }
  }
  UNISONO_DEVICE u64 counter_address(u64 arena, u32 sender) const {
    return arena + (work_.counters + (channel_ * context_.near + sender) * kCounterBytes);
  }
  UNISONO_DEVICE u64 counter_after(u32 phases) const { return round_ << kPhaseBits | phases; }
  UNISONO_DEVICE u64 doorbell(u32 field) const {
    return work_.doorbells + channel_ * sizeof(Doorbell) + field;
  }

  UNISONO_DEVICE void send_headers(u64 weight) const {
    each_peer([&](u32 place) {
      Header header{signature(), weight, kOutOfReach, 0};
      if (item_.views[0] != 0) {
        header.input = item_.input + words_[item_.views[0] + place];
        header.output = item_.output + words_[item_.views[1] + place];
      }
      send_header(context_, words_[place], call_, header);
    });
  }

  // Tells the movers of the call.
  UNISONO_DEVICE void open(u64 weight) const {
    if (lane() < 2) scratch_.arithmetics[lane()] = arithmetic()[lane()];
    if (lane() == 0) {
      scratch_.signature = signature();
      note(context_.place, {{}, weight, item_.input, item_.output});
    }
    arch::sync_wave();
    tracer_.mark(kMarkItem, channel_, round_, item_.signature[0], item_.signature[1]);
  }

  UNISONO_DEVICE void note(u32 place, const Header& header) const {
    scratch_.inputs[place] = header.input;
    scratch_.outputs[place] = header.output;
    scratch_.weights[place] = header.weight;
  }

  // Gives false in every lane on a failure. A lane clears `are_in_reach` if one of its peers' buffers are
  // not.
  UNISONO_DEVICE bool receive_headers(bool& are_in_reach) const {
    bool is_fine = true;
    each_peer([&](u32 place) {
      Header header;
      is_fine &= receive_header<5>(context_, call_, place, signature(), header);
      note(place, header);
      if (header.input == kOutOfReach) are_in_reach = false;
    });
    arch::sync_wave();
    return !arch::wave_any(!is_fine);
  }

  // Gives false in every lane on a failure.
  UNISONO_DEVICE bool await(const Program& program, const Phase& phase, u32 index, bool is_direct,
                            bool is_last) const {
    const bool awaits_area = index == 0 && !is_direct && !is_area_free_ && round_ > 1;
    // A rank that has failed may overwrite its buffers, so what was read from them counts only if it had not.
    const bool minds_failures = is_direct && is_last;
    const bool awaits_proxy = UNISONO_UNLIKELY(phase.awaits_proxy);
    if (!awaits_area && !minds_failures && !awaits_proxy && phase.waits == 0) return true;
    bool is_fine = true;
    each_peer([&](u32 place) {
      const u64 awaited = awaits_area                ? (round_ - 1) << kPhaseBits
                          : phase.waits >> place & 1 ? counter_after(index)
                                                     : 0;
      if (awaited == 0 && !minds_failures) return;
      const u64 address = counter_address(context_.arena, place);
      bool has_failed = false;
      is_fine &= await_peer(context_, place, signature(), [&] {
        const u64 counter = arch::load_relaxed(address);
        const u64 failure =
            minds_failures ? arch::load_relaxed(context_.arena + work_.failures + 8 * place) : 0;
        has_failed = failure != 0 && (call_ + 1 - u32(failure)) % kCallNumbers < kCallNumbers / 2;
        return counter >= awaited || has_failed;
      });
      arch::acquire(address);
      if (UNISONO_UNLIKELY(has_failed)) {
        fail(context_, kPeerFailed, place, signature(), {});
        is_fine = false;
      }
    });
    if (awaits_proxy && lane() == 0) is_fine = is_fine && await_proxy(program, index);
    return !arch::wave_any(!is_fine);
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
    const u64 counter = counter_after(index + 1);
    each_peer([&](u32 place) {
      if (!(phase.signals >> place & 1)) return;
      const u64 address = counter_address(words_[place], context_.place);
      phase.publishes ? arch::store_release(address, counter) : arch::store_after_reads(address, counter);
    });
    if (UNISONO_UNLIKELY(phase.rings_proxy) && lane() == 0)
      arch::store_release(doorbell(kDoorbell_done), counter);
  }

  // A stream's wait cannot speak for itself.
  UNISONO_DEVICE void report_meeting(bool follows) const {
    if (slice_ != 0) return;
    each_peer([&](u32 place) {
      follows ? report_wait(context_, place, kInCollective, signature()) : report_progress(context_, place);
    });
  }

  static UNISONO_DEVICE u32 advanced(u32 index, u32 advance, u32 repeat, u32 modulus) {
    return UNISONO_UNLIKELY(repeat > 0) ? (index + advance * repeat) % modulus : index;
  }

  UNISONO_DEVICE Endpoint resolve(const Program& program, Operand operand, u64 offset, u32 repeat) const {
    const Space space = Space(operand.space);
    Endpoint endpoint{0, 0, operand.sender, operand.is_partial != 0, false, false};
    if (space <= Space::kOutput) {
      endpoint.address = (space == Space::kInput ? scratch_.inputs : scratch_.outputs)[operand.place] +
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

  UNISONO_DEVICE void prepare(const Program& program, const Phase& phase, u32 number, u32 repeat) const {
    const u64 within = u64(number) * program.chunk, offset = slice_ * program.span + within;
    const u32 most = program.span - within < program.chunk ? u32(program.span - within) : program.chunk;
    if (UNISONO_UNLIKELY(work_.doorbells != 0) && lane() == 0 && repeat == 0 &&
        &phase == at<Phase>(program.phases))
      tell_proxy(program, offset, most);

    if (lane() == 0) scratch_.round = round_;
#ifdef UNISONO_MULTICAST
    if (lane() == 0) scratch_.multicast_arena = phase.steps > 0 && steps(phase)->multicasts ? words_[0] : 0;
#endif
    bool is_ragged = false;
    UNISONO_NO_UNROLL
    for (u32 i = lane(); i < phase.operands; i += arch::kWave) {
      const Endpoint endpoint = resolve(program, operands(phase)[i], offset, repeat);
      scratch_.endpoints[i] = endpoint;
      is_ragged |= endpoint.address % 16 != 0;
    }
    arch::sync_wave();
    is_ragged = arch::wave_any(is_ragged);
    UNISONO_NO_UNROLL
    for (u32 i = lane(); i < phase.steps; i += arch::kWave) {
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

  UNISONO_DEVICE void start(u32 steps, u32 index) const {
    tracer_.mark(kMarkPhase, channel_, index);
    start_movers(scratch_, steps);
  }

  UNISONO_DEVICE bool finish(bool is_fine) const {
    if (!await_movers(is_fine)) return false;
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
  u64& history_;
  u64 round_;
  // Whether every peer is known to have left the round before the last.
  bool is_area_free_;
};

}  // namespace unisono
