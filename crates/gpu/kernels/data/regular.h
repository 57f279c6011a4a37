// Loads and stores tiles in which every row is whole and aligned, or lies outside. Nearly all bytes go this
// way.
#pragma once

#include "data/rows.h"

namespace unisono {

// A lane's place in such a tile. With a constant depth, the rows of a source share one address.
template <Frame kFrame, bool kFlagged>
class RegularTile {
 public:
  UNISONO_DEVICE RegularTile(const Move& move, const Endpoint* endpoints, u32 tile, u32 depth_shift)
      : move_(move),
        endpoints_(endpoints),
        depth_shift_(depth_shift),
        position_((tile << depth_shift) * arch::kWave + arch::thread_index() % arch::kWave),
        offset_(kLines ? 16 * (position_ - position_ / kLineLanes)
                       : kPace / arch::kWave * position_ - move.lead),
        bytes_(kLines && holds_line_flag() ? 0 : move.bytes) {}

  // Starts the loads of sources without flags. The rows of missing sources get the `identity`.
  template <bool kStreams = false>
  UNISONO_DEVICE void load(Rows& rows, u64 identity) const {
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) fill_row(rows.row[row], kFlagged || !is_sure(row) ? identity : 0);
    u64 addresses[kRows];
    u32 loads = 0;
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      addresses[row] = source(row).address + offset_;
      loads |= u32(has_source(row) & !(kFlagged && source(row).is_flagged)) << row;
    }
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      const bool is_active = (loads >> row & 1) & is_inside(depth(row));
      const u64 address = addresses[row] + depth(row) * kPace;
      if constexpr (kPackets) {
        if (is_active) fill_row(rows.row[row], arch::load<u64>(address));
      } else {
        arch::load_if<kStreams>(is_active, address, rows.row[row]);
      }
    }
  }

  // Gives false on abort.
  template <class Job>
  UNISONO_DEVICE bool await(const Job& job, Rows& rows) const {
    u32 awaited = 0;
    u64 addresses[kRows];
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      awaited |= u32(has_source(row) & source(row).is_flagged & is_framed(depth(row))) << row;
      addresses[row] = source(row).address + 16 * (position_ + depth(row) * arch::kWave);
    }
    const auto address = [&](u32 row) { return addresses[row]; };
    return await_frames(job, rows, endpoints_, move_.sources, depth_shift_, awaited, address);
  }

  template <bool kStreams = false>
  UNISONO_DEVICE void store_plain(const Rows& rows, u64 start) const {
    const u64 address = start + offset_;
    each_result([&](u32 row) {
      const Vector data = rows.get(row);
      if (kPackets && is_inside(row))
        arch::store<u64>(address + row * kPace, data.word[0] | u64(data.word[1]) << 32);
      if (!kPackets) arch::store_if<kStreams>(is_inside(row), address + row * kPace, data);
    });
  }

  template <class Job>
  UNISONO_DEVICE void store(const Job& job, const Rows& rows) const {
    UNISONO_NO_UNROLL
    for (u32 i = move_.sources; i < move_.sources + move_.destinations; i++) {
      const Endpoint to = endpoints_[i];
      if (kFlagged && to.is_flagged) {
        const u64 flag = job.flag(to), address = to.address + 16 * position_;
        arch::sync_wave();
        each_result([&](u32 row) {
          store_frame<kFrame>(address + 16 * row * arch::kWave, rows.get(row), flag, is_framed(row));
        });
      } else if (!kFlagged && to.streams) {
        store_plain<true>(rows, to.address);
      } else if (!kFlagged || move_.reduces || to.address != endpoints_[0].address) {
        store_plain(rows, to.address);
      }
    }
  }

 private:
  static constexpr bool kLines = kFlagged && kFrame == Frame::kLine, kPackets = kFlagged && !kLines;
  // From one row to the next in a buffer.
  static constexpr u32 kPace = arch::kWave * (kLines ? 14 : kPackets ? kPacketData : 16);

  UNISONO_DEVICE u32 depth(u32 row) const { return row & ((1u << depth_shift_) - 1); }
  UNISONO_DEVICE bool is_sure(u32 row) const { return source_in(row, depth_shift_) == 0; }
  UNISONO_DEVICE bool has_source(u32 row) const {
    return is_sure(row) || source_in(row, depth_shift_) < move_.sources;
  }
  // The job's table has room past its last endpoint.
  UNISONO_DEVICE const Endpoint& source(u32 row) const { return endpoints_[source_in(row, depth_shift_)]; }
  UNISONO_DEVICE bool is_inside(u32 depth) const { return u32(offset_) + depth * kPace < bytes_; }
  UNISONO_DEVICE bool is_framed(u32 depth) const {
    return framed_before<kFrame>(position_) + depth * kPace < move_.bytes;
  }

  template <class Work>
  UNISONO_DEVICE void each_result(Work work) const {
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      if ((row & (row - 1)) == 0 && row >> depth_shift_ != 0) break;
      work(row);
    }
  }

  const Move& move_;
  const Endpoint* endpoints_;
  const u32 depth_shift_, position_;
  // It is negative in the rows of the lead.
  const i32 offset_;
  const u32 bytes_;
};

}  // namespace unisono
