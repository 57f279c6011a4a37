// The kernel for programs that are one exchange of packets: a rank sends, and then receives and reduces.
//
// A lane carries 8 bytes of every part from end to end. A group's calls share the round: a block sends for
// all that it serves before it waits for any. Calls take their slots from a ring, one after another.

#include "collectives/header.h"
#include "data/ragged.h"
#include "launch/launch.h"
#include "launch/trace.h"

namespace unisono {

// A lone exchange has a block for each unit.
template <class Work>
UNISONO_DEVICE void each_unit_of(const FewExchanges&, u32 block, Work work) {
  work(block);
}
template <class Work>
UNISONO_DEVICE void each_unit_of(const ManyExchanges& args, u32 block, Work work) {
  UNISONO_NO_UNROLL
  for (u32 unit = block; unit < args.common.units; unit += arch::grid_size()) work(unit);
}

UNISONO_DEVICE u32 exchange_of(const FewExchanges&, u32) { return 0; }
UNISONO_DEVICE u32 exchange_of(const ManyExchanges& args, u32 unit) { return args.exchange_of_unit[unit]; }
UNISONO_DEVICE const Recipe& recipe_of(const FewExchanges& args, const Exchange&) { return args.recipes[0]; }
UNISONO_DEVICE const Recipe& recipe_of(const ManyExchanges& args, const Exchange& exchange) {
  return args.recipes[exchange.recipe];
}

// The block's last wave minds the headers.
UNISONO_DEVICE u32 data_lanes() { return arch::block_size() - arch::kWave; }
UNISONO_DEVICE bool minds_headers() { return arch::thread_index() >= data_lanes(); }

// A block's worth of one exchange, among up to `kWidth` ranks.
template <u32 kWidth>
class Unit {
 public:
  template <class Args>
  UNISONO_DEVICE Unit(const Args& args, Sequence sequence, u32 unit)
      : common_(args.common),
        context_(args.common.context),
        exchange_(args.exchanges[exchange_of(args, unit)]),
        recipe_(recipe_of(args, exchange_)),
        index_(exchange_of(args, unit)),
        begin_((unit - exchange_.first_unit) * u32(common_.span)),
        sequence_(sequence) {
    end_ = begin_ + u32(common_.span) < exchange_.bytes ? begin_ + u32(common_.span) : exchange_.bytes;
    is_whole_ = (u32(exchange_.input) | u32(exchange_.output) | u32(exchange_.stride)) % kPacketData == 0;
  }

  UNISONO_DEVICE void trace(const Tracer& tracer, const Launch& launch) const {
    if (UNISONO_TRACES)
      tracer.mark(kMarkItem, 0, launch.sequence().call() + index_, signature().count, recipe_.kind);
  }

  // Gives false after an earlier failure. The input may then be what a failed call has left, so no peer may
  // get it.
  UNISONO_DEVICE bool send(const Launch& launch) {
    if (minds_headers()) {
      if (!minds_peer()) return true;
      sequence_ = launch.sequence();
      if (has_failed(context_)) return false;
      const u64 weight = recipe_.arithmetic.weighs ? own_weight() : 0;
      send_header(context_, common_.arenas[header_lane()], call(), {signature(), weight, kOutOfReach, 0});
      return true;
    }
    UNISONO_NO_UNROLL
    for (u32 at = first_byte(); at < end_; at += pace()) {
      u32 rows[kWidth][2] = {};
      load_input(rows, at, [&](u32 place) { return recipe_.send_parts[place]; });
      // These are needed only now, so that their loads travel beside those of the input.
      sequence_ = launch.sequence();
      if (has_failed(context_)) return false;
      const u32 own_flag = flag();
      u64 addresses[kWidth];
      UNISONO_UNROLL
      for (u32 place = 0; place < kWidth; place++)
        addresses[place] = common_.arenas[place] + packet_offset(recipe_.send_slots[place], at);
      UNISONO_UNROLL
      for (u32 place = 0; place < kWidth; place++)
        arch::store_packet_if(recipe_.send_parts[place] != kNoHop, addresses[place],
                              {{rows[place][0], own_flag, rows[place][1], own_flag}});
    }
    return true;
  }

  // Gives false on a failure.
  UNISONO_DEVICE bool receive() const {
    Header header;
    if (minds_headers())
      return !minds_peer() || receive_header<2>(context_, call(), header_lane(), signature(), header);
    const Arithmetic& arithmetic = recipe_.arithmetic;
    if (UNISONO_UNLIKELY(arithmetic.weighs) && !receive_weights()) return false;
    UNISONO_NO_UNROLL
    for (u32 at = first_byte(); at < end_; at += pace()) {
      u32 own[1][2] = {}, rows[kWidth][2];
      const auto load_own = [&] { load_input(own, at, [&](u32) { return recipe_.own_part; }); };
      if (!await_packets(rows, at, load_own)) return false;
      UNISONO_UNROLL
      for (u32 i = 0; i < 2 * kWidth; i++) {
        if (recipe_.receive_slots[i / 2] == kOwnInput) rows[i / 2][i % 2] = own[0][i % 2];
      }
      if (recipe_.reduces)
        fold_rows<1>(rows, 1, {arithmetic, arithmetic.weighs != 0, Finish(arithmetic.finish)});
      UNISONO_UNROLL
      for (u32 row = 0; row < kWidth && recipe_.receive_parts[row] != kNoHop; row++) {
        const u64 address = exchange_.output + part_offset(recipe_.receive_parts[row], at);
        is_whole_ ? arch::store<u64>(address, rows[row][0] | u64(rows[row][1]) << 32)
                  : store_ragged(address, length(at), rows[row][0], rows[row][1], 0, 0);
      }
    }
    return true;
  }

  // The whole block calls it, once it has read all that it was sent.
  UNISONO_DEVICE void scrub_if_due() const {
    if (!must_scrub(flag())) return;
    const u32 end = end_ < exchange_.bytes ? end_ : slot_bytes() / 2;
    UNISONO_NO_UNROLL
    for (u32 slot = 0; slot < recipe_.slots; slot++) {
      UNISONO_NO_UNROLL
      for (u32 at = first_byte(); at < end; at += kPacketData * arch::block_size())
        arch::store_packet(context_.arena + packet_offset(slot, at), make_packet(0, flag()));
    }
  }

 private:
  static UNISONO_DEVICE u32 pace() { return kPacketData * data_lanes(); }
  static UNISONO_DEVICE u32 header_lane() { return arch::thread_index() - data_lanes(); }
  UNISONO_DEVICE bool minds_peer() const {
    return begin_ == 0 && header_lane() < context_.near && header_lane() != context_.place;
  }

  UNISONO_DEVICE u32 call() const { return sequence_.call() + index_; }
  UNISONO_DEVICE u64 ring_byte() const {
    return (sequence_.ring_unit() + exchange_.ring_unit) * kRingUnitBytes;
  }
  UNISONO_DEVICE u32 flag() const { return packet_flag(ring_byte() >> common_.ring_shift); }
  UNISONO_DEVICE Signature signature() const {
    return {exchange_.stride >> recipe_.element_shift, recipe_.kind};
  }
  UNISONO_DEVICE u64 own_weight() const {
    return weight_of(recipe_.scalar, recipe_.scalar_is_address, recipe_.arithmetic.element_bytes,
                     Format(recipe_.arithmetic.format));
  }
  UNISONO_DEVICE u32 first_byte() const { return begin_ + kPacketData * arch::thread_index(); }
  UNISONO_DEVICE u32 length(u32 at) const { return end_ - at < kPacketData ? end_ - at : kPacketData; }
  UNISONO_DEVICE u64 part_offset(u32 part, u32 at) const { return part * exchange_.stride + at; }
  UNISONO_DEVICE u32 slot_bytes() const {
    return (2 * exchange_.bytes + kRingUnitBytes - 1) / kRingUnitBytes * kRingUnitBytes;
  }
  UNISONO_DEVICE u32 packet_offset(u32 slot, u32 at) const {
    return common_.ring +
           ((u32(ring_byte()) + slot * slot_bytes() + 2 * at) & ((1u << common_.ring_shift) - 1));
  }

  UNISONO_DEVICE u64 slot(u32 row, u32 at) const {
    return context_.arena + packet_offset(recipe_.receive_slots[row], at);
  }

  template <u32 kCount, class Part>
  UNISONO_DEVICE void load_input(u32 (&rows)[kCount][2], u32 at, Part part) const {
    auto each_row = [&](auto load) {
      UNISONO_UNROLL
      for (u32 row = 0; row < kCount; row++) {
        if (part(row) != kNoHop) load(rows[row], exchange_.input + part_offset(part(row), at));
      }
    };
    if (!UNISONO_UNLIKELY(!is_whole_))
      return each_row([](u32(&row)[2], u64 address) { fill_row(row, arch::load<u64>(address)); });
    each_row([&](u32(&row)[2], u64 address) { begin_ragged_load(row, address, length(at)); });
    each_row([&](u32(&row)[2], u64 address) { end_ragged_load(row, address, length(at)); });
  }

  // Fills the rows that come from peers with their packets, and the others with the identity. The loads of
  // `beside` travel with the first of those.
  template <class Beside>
  UNISONO_DEVICE bool await_packets(u32 (&rows)[kWidth][2], u32 at, Beside beside) const {
    u32 packets[kWidth][4];
    UNISONO_UNROLL
    for (u32 i = 0; i < 4 * kWidth; i++)
      packets[i / 4][i % 4] = make_packet(recipe_.arithmetic.identity, flag()).word[i % 4];
    Polling polling;
    for (u32 missing = 1; missing != 0;) {
      UNISONO_UNROLL
      for (u32 row = 0; row < kWidth; row++)
        arch::load_packet_if(recipe_.receive_slots[row] < kOwnInput, slot(row, at), packets[row]);
      if (polling.turns == 0) beside();
      // This branch keeps the assembler from waiting for some loads before it has started all.
      if (polling.is_time_to_check()) {
        if (must_give_up(context_)) return false;
        report_senders(at, false);
      }
      missing = 0;
      UNISONO_UNROLL
      for (u32 row = 0; row < kWidth; row++)
        missing |= (packets[row][1] ^ flag()) | (packets[row][3] ^ flag());
    }
    if (polling.has_checked()) report_senders(at, true);
    UNISONO_UNROLL
    for (u32 i = 0; i < 2 * kWidth; i++) rows[i / 2][i % 2] = packets[i / 2][i % 2 * 2];
    return true;
  }

  // A peer may die between its header and its packets.
  UNISONO_DEVICE void report_senders(u32 at, bool is_over) const {
    UNISONO_NO_UNROLL
    for (u32 row = 0; row < kWidth; row++) {
      if (recipe_.receive_slots[row] >= kOwnInput) continue;
      const u32 sender = recipe_.senders[row];
      if (!has_arrived(arch::load_packet(slot(row, at)), flag())) {
        report_wait(context_, sender, kInCollective, signature());
      } else if (is_over) {
        report_progress(context_, sender);
      }
    }
  }

  // The whole wave calls it. Its first lanes each fetch a row's scalar from its sender's header.
  UNISONO_DEVICE bool receive_weights() const {
    const u32 row = arch::thread_index() % arch::kWave;
    bool is_fine = true;
    arch::sync_wave();
    if (row < kWidth) {
      Header header{{}, unit_weight(recipe_.arithmetic)};
      if (recipe_.receive_slots[row] == kOwnInput) header.weight = own_weight();
      if (recipe_.receive_slots[row] < kOwnInput)
        is_fine = receive_header<3>(context_, call(), recipe_.senders[row], signature(), header);
      row_weights()[row] = header.weight;
    }
    arch::sync_wave();
    return !arch::wave_any(!is_fine);
  }

  const Exchanges& common_;
  const Context& context_;
  const Exchange& exchange_;
  const Recipe& recipe_;
  const u32 index_, begin_;
  Sequence sequence_;
  u32 end_;
  // Whether every packet is full, and every buffer aligned to one.
  bool is_whole_;
};

template <u32 kWidth, class Args>
UNISONO_DEVICE void run_exchanges(const Args& args) {
  const Context& context = args.common.context;
#ifdef K_TOUCH
  {
    u64 sum = 0;
    UNISONO_UNROLL
    for (u32 i = 0; i < 36; i += 4)
      sum += reinterpret_cast<const u64*>(&args)[i] +
             reinterpret_cast<const u64*>(&args)[i + arch::thread_index() / 1024];
    if (sum == 0x9e3779b97f4a7c15ull) __nanosleep(1);
  }
#endif
  const Launch launch(context);
  Sequence sequence{};
  auto each_unit = [&](u32 block, auto work) {
    each_unit_of(args, block, [&](u32 unit) { work(Unit<kWidth>(args, sequence, unit)); });
  };
  const Tracer tracer{context.state, arch::block_index(), arch::thread_index() == 0};
  tracer.mark(kMarkLaunch);
  bool failed = false;
  each_unit(arch::block_index(), [&](Unit<kWidth> unit) {
    unit.trace(tracer, launch);
    tracer.mark(kMarkPhase, 0, 0);
    failed |= !unit.send(launch);
  });
  tracer.mark(kMarkPhase, 0, 1);
  STAMP(2);
  sequence = launch.sequence();

  // Sending never waits, so even a block without room has done that.
  static UNISONO_SHARED u64 duties;
  const u32 first_flag = packet_flag(sequence.ring_unit() * kRingUnitBytes >> args.common.ring_shift);
  const bool scrubs = must_scrub(first_flag) || must_scrub(first_flag + 1);
  UNISONO_NO_UNROLL
  for (u32 block = launch.is_admitted() ? arch::block_index() : kMostBlocks; block < kMostBlocks;) {
    STAMP(3);
    // Every lane goes on after a failure, since waves must stay together.
    if (!arch::wave_any(failed))
      each_unit(block, [&](const Unit<kWidth>& unit) { failed |= !unit.receive(); });
    STAMP(4);
    if (UNISONO_UNLIKELY(scrubs)) {
      arch::sync_block();
      each_unit(block, [](const Unit<kWidth>& unit) { unit.scrub_if_due(); });
    }
    if (!launch.stands_in()) break;
    if (block == 0) {
      if (arch::thread_index() == data_lanes()) duties = launch.await_roll();
      arch::sync_block();
    }
    block = next_duty(duties, block);
  }
  const bool poisons = launch.end(failed, [] {});
  launch.advance(sequence.after(context.calls, sequence.channel(), context.advance));
  tracer.end(UNISONO_TRACES && has_failed(context));
  UNISONO_NO_UNROLL
  for (u32 index = 0; poisons && index < context.calls; index++) {
    const Exchange& exchange = args.exchanges[index];
    const Recipe& recipe = recipe_of(args, exchange);
    poison(exchange.output - exchange.offset, exchange.stride * recipe.output_parts,
           Format(recipe.arithmetic.format));
  }
}

// Each width is compiled by itself, and so all at once. A whole block of a narrow one takes half a
// multiprocessor.
UNISONO_KERNEL(unisono_exchange, UNISONO_EXCHANGES, UNISONO_BLOCK*(UNISONO_WIDTH < 8 ? 2 : 1)) {
  run_exchanges<UNISONO_WIDTH>(args);
}

}  // namespace unisono
