// Runs one channel of one collective, by interpreting its plan.
#pragma once

#include "any_step.h"
#include "border.h"
#ifdef UNISONO_MULTICAST
#include "multicast.h"
#endif

namespace unisono {

// The block's shared memory.
struct Bench {
  u64 words[kWorkWords];
  u64 addresses[kMostOperands];
  // What each rank said in its greeting.
  u64 inputs[kMostRanks], outputs[kMostRanks], scalars[kMostRanks];

  template <class T>
  UNISONO_DEVICE const T* at(u32 word) const {
    return reinterpret_cast<const T*>(words + word);
  }
  // The work begins with every rank's arena.
  UNISONO_DEVICE u64 arena(u32 rank) const { return words[rank]; }
};

UNISONO_DEVICE_OUTLINED bool move_lines(Move move, Summation sum, Team team, const Context& context,
                                        u64 round, u32 positions) {
  return walk_any_width(LineWalk{context, round, positions}, move, sum, Course{team});
}

class Interpreter {
 public:
  UNISONO_DEVICE Interpreter(const Work& work, Bench& bench, const Item& item, u32 channel)
      : work_(work), context_(work.context), bench_(bench), item_(item), channel_(channel) {}

  // Gives false, in every thread, once the communicator has failed.
  UNISONO_DEVICE bool run(u64 round) {
    round_ = round;
    trace_block(context_, kMarkItem, channel_, round, item_.signature);
    const Program* program = &item_.staged;
    const bool sliced = work_.sliced;
    for (u32 number = sliced ? work_.only_round : 0; number < program->rounds; number++) {
      u32 phase = sliced ? work_.only_phase : 0;
      if (phase == 0) greet_peers(number);
      bool heard = false;
      if (number == 0 && item_.direct.rounds != 0) {
        if (arch::block_any(!hear_peers())) return false;
        if (!arch::block_any(is_out_of_reach())) program = &item_.direct;
        heard = true;
      }
      for (; phase < program->phase_count; phase++) {
        bool fine = heard || phase == 0 || hear_peers();
        heard |= phase > 0;
        if (!run_phase(*program, number, phase, heard, fine)) return false;
        if (sliced) report_meeting(phase + 1 < program->phase_count);
        if (sliced && phase + 1 < program->phase_count) return true;
      }
      if (must_scrub(round_)) scrub(context_, channel_, round_);
      round_++;
      if (sliced) break;
    }
    if (arch::thread_index() == 0) arch::store<u64>(round_address(context_, channel_), round_);
    return true;
  }

 private:
  static constexpr u32 kGreetingWords = 5;

  UNISONO_DEVICE bool is_near_peer(u32 rank) const {
    return rank < context_.ranks && rank != context_.rank && !is_far(work_.border, rank);
  }

  // Thread `r` speaks and listens to rank `r`.
  UNISONO_DEVICE void greet_peers(u32 number) {
    const u32 peer = arch::thread_index();
    if (peer == context_.rank && work_.border.far != 0)
      post_round(work_.border, channel_, round_, number, item_.signature, own_scalar());
    if (!is_near_peer(peer)) return;
    u64 input = item_.input, output = item_.output;
    if (item_.reach == kByViews) {
      input = bench_.words[item_.views + 2 * peer];
      output = bench_.words[item_.views + 2 * peer + 1];
    }
    if (item_.reach == kUnreachable) input = kOutOfReach;
    const u64 words[kGreetingWords] = {item_.signature[0], item_.signature[1], input, output, own_scalar()};
    greet(bench_.arena(peer) + greeting_offset(context_, channel_, round_, context_.rank), round_, words);
  }

  // A stream's wait cannot speak for itself.
  UNISONO_DEVICE void report_meeting(bool follows) const {
    const u32 peer = arch::thread_index();
    if (channel_ == 0 && peer < context_.ranks)
      report_wait(context_, peer, follows ? round_ : 0, item_.signature);
  }

  UNISONO_DEVICE u64 own_scalar() const {
    if (item_.op != kPreMulSum) return 0;
    u64 scalar = item_.scalar_is_address ? load_element(item_.scalar, item_.element_bytes) : item_.scalar;
    for (u32 bits = 8 * item_.element_bytes; bits < 64; bits *= 2) scalar |= scalar << bits;
    return scalar;
  }

  UNISONO_DEVICE bool hear_peers() {
    const u32 peer = arch::thread_index();
    if (!is_near_peer(peer)) return true;
    // A peer that runs this call with a packet kernel sends its signature alone.
    const u32 expected = item_.direct.rounds != 0 || item_.op == kPreMulSum ? kGreetingWords : 2;
    u64 words[kGreetingWords];
    bool agrees = hear(context_, channel_, round_, peer, item_.signature, expected, words);
    bench_.inputs[peer] = words[2];
    bench_.outputs[peer] = words[3];
    bench_.scalars[peer] = words[4];
    return agrees;
  }

  UNISONO_DEVICE bool is_out_of_reach() const {
    const u32 rank = arch::thread_index();
    if (rank >= context_.ranks) return false;
    return rank == context_.rank ? item_.reach == kUnreachable : bench_.inputs[rank] == kOutOfReach;
  }

  UNISONO_DEVICE bool run_phase(const Program& program, u32 number, u32 index, bool heard, bool fine) {
    const Phase& phase = bench_.at<Phase>(program.phases)[index];
    const Operand* operands = bench_.at<Operand>(phase.operands);
    const u64 within = number * program.chunk;
    const u64 offset = channel_ * program.span + within;

    for (u32 i = arch::thread_index(); i < phase.operand_count; i += arch::block_size()) {
      bench_.addresses[i] = resolve(program, operands[i], offset);
    }
    // Other threads than those that greet mind the counters, so that both waits overlap.
    const u32 peer = arch::thread_index() - kMostRanks;
    const bool counts = program.protocol == kSimple && peer < context_.ranks;
    const Border& border = work_.border;
    if (counts && (phase.waits & ~border.far) >> peer & 1) {
      fine = await_signal(context_, peer, channel_, round_, index - 1, item_.signature);
    } else if (counts && phase.is_gated && (peer == context_.rank || phase.waits >> peer & 1)) {
      fine = await_proxy(context_, border, channel_, counter_after(round_, index));
      if (peer != context_.rank && item_.op == kPreMulSum)
        bench_.scalars[peer] = arch::load_relaxed(gate_address(border, channel_, kGate_scalars) + 8 * peer);
    }
    if (peer == context_.rank && item_.op == kPreMulSum) bench_.scalars[peer] = own_scalar();
    if (arch::block_any(!fine)) return false;
    // Every peer's block is resident now, so the next kernel cannot take a multiprocessor that one needs.
    const bool is_last = item_.is_last && channel_ + arch::grid_size() >= item_.channels;
    if (heard && is_last && work_.pipes_in_use == 0) arch::admit_next_kernel();

    if (phase.step_count > 0) {
      trace_block(context_, kMarkPhase, channel_, index);
      const u64 most = program.span - within < program.chunk ? program.span - within : program.chunk;
      if (arch::block_any(!run_steps(program, phase, offset, within < program.span ? most : 0))) return false;
      trace_block(context_, kMarkWait, channel_);
    }
    if (counts && (phase.signals & ~border.far) >> peer & 1) {
      signal(context_, bench_.arena(peer), channel_, round_, index, phase.publishes);
    } else if (peer == context_.rank && (phase.signals & border.far) != 0) {
      arch::store_release(gate_address(border, channel_, kGate_done), counter_after(round_, index));
    }
    return true;
  }

  UNISONO_DEVICE u64 resolve(const Program& program, Operand operand, u64 offset) const {
    if (operand.crosses != 0)
      return crossing_area(context_, work_.border, channel_, operand.crosses) +
             operand.index * program.slot_bytes;
    if (operand.place == kSlot) {
      return bench_.arena(operand.rank) + area_offset(context_, program.protocol, channel_, round_) +
             operand.index * program.slot_bytes;
    }
    const bool own = operand.rank == context_.rank;
    const u64 input = own ? item_.input : bench_.inputs[operand.rank];
    const u64 output = own ? item_.output : bench_.outputs[operand.rank];
    return (operand.place == kInput ? input : output) + operand.index * program.stride + offset;
  }

  // The block's waves form one team for each step, as far as they go.
  UNISONO_DEVICE bool run_steps(const Program& program, const Phase& phase, u64 offset, u64 most) {
    const u32 lanes = phase.team_waves * arch::kWave;
    const u32 own_team = arch::thread_index() / arch::kWave * phase.team_reciprocal >> 16;
    if (own_team >= phase.teams) return true;
    const Team team{arch::thread_index() - own_team * lanes, lanes};
    UNISONO_NO_UNROLL
    for (u32 i = own_team; i < phase.step_count; i += phase.teams) {
      const Step step = bench_.at<Step>(phase.steps)[i];
      const u64 start = step.part * program.stride;
      const u64 part_end = start + program.stride < program.total ? start + program.stride : program.total;
      if (start + offset >= part_end) continue;
      const u64 left = part_end - start - offset;
      const Move move{bench_.addresses + step.first_operand,
                      bench_.at<Operand>(phase.operands) + step.first_operand, step.sources,
                      step.destinations, left < most ? left : most};
      if (!run_step(program, step, move, team)) return false;
    }
    return true;
  }

  UNISONO_DEVICE bool run_step(const Program& program, Step step, const Move& move, Team team) {
#ifdef UNISONO_MULTICAST
    if (step.multicasts &&
        run_in_switch(context_, item_, move.addresses[0] - bench_.arena(0), move.bytes, team))
      return true;
#endif
    const bool reduces = step.reduces && item_.reduces;
    const bool suits_loop = !reduces || (item_.is_plain_sum && step.is_plain);
    const Summation sum{item_.identity, item_.dtype, item_.element_bytes, item_.scale};
    if (suits_loop && program.protocol == kSimple) {
      move_plain(move, sum, team);
      return true;
    }
    u32 done = 0;
    if (suits_loop && program.protocol == kLL128 && !is_skewed(move, 0, team)) {
      done = u32(move.bytes) / kLineData * kLineLanes;
      if (!move_lines(move, sum, team, context_, round_, done)) return false;
      if (done / kLineLanes * kLineData == move.bytes) return true;
    }
    const Reducer reducer{bench_.scalars, item_.dtype, item_.op, item_.planes, program.plane_bytes};
    // The last wave has had the least to do.
    const Team reversed{team.lanes - arch::kWave - team.lane + team.lane % arch::kWave * 2, team.lanes};
    return run_any_step(move, {&context_, round_, program.protocol}, reducer, reduces, reversed, done);
  }

  const Work& work_;
  const Context& context_;
  Bench& bench_;
  const Item& item_;
  const u32 channel_;
  u64 round_;
};

}  // namespace unisono
