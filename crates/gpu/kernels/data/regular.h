// Loads and stores tiles without flags in which every row is whole and aligned, or lies outside. Nearly all
// bytes go this way.
#pragma once

#include "data/rows.h"

namespace unisono {

// A lane's place in such a tile.
class RegularTile {
 public:
  UNISONO_DEVICE RegularTile(const Move& move, u32 tile, u32 depth_shift)
      : sources_(move.sources),
        bytes_(move.bytes),
        depth_shift_(depth_shift),
        offset_((tile << depth_shift) * kPace + 16 * (arch::thread_index() % arch::kWave) - move.lead) {}

  // The same tile. Once its depth is a constant, the rows of a source share one address.
  UNISONO_DEVICE RegularTile at_depth(u32 depth_shift) const {
    RegularTile known = *this;
    known.depth_shift_ = depth_shift;
    return known;
  }

  // The rows of missing sources stay as they are. Their endpoints are read, but not used.
  template <bool kStreams>
  UNISONO_DEVICE void load(Rows& rows, const Endpoint* sources) const {
    u64 addresses[kRows];
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++)
      addresses[row] = sources[source_in(row, depth_shift_)].address + offset_;
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      const u32 source = source_in(row, depth_shift_), depth = row % (1u << depth_shift_);
      const bool is_active = (source == 0 || source < sources_) & is_inside(depth);
      arch::load_if<kStreams>(is_active, addresses[row] + depth * kPace, rows.row[row]);
    }
  }

  template <bool kStreams, u32 kMostRows>
  UNISONO_DEVICE void store(const Rows& rows, u64 start) const {
    const u64 address = start + offset_;
    UNISONO_UNROLL
    for (u32 row = 0; row < kMostRows; row++)
      arch::store_if<kStreams>((row >> depth_shift_ == 0) & is_inside(row), address + row * kPace,
                               rows.get(row));
  }

 private:
  // From one row to the next in a buffer.
  static constexpr u32 kPace = 16 * arch::kWave;

  UNISONO_DEVICE bool is_inside(u32 depth) const { return u32(offset_) + depth * kPace < bytes_; }

  u32 sources_, bytes_, depth_shift_;
  // It is negative in the rows of the lead.
  i32 offset_;
};

}  // namespace unisono
