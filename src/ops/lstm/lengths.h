#pragma once

#include <algorithm>
#include <array>

#include "core/gather_table.h"
#include "ops/lstm/problem.h"

namespace hotlayers::lstm_detail {

/// Lengths from the host travel as kernel arguments, since a copy from pageable memory would wait
/// for the stream, and could not be captured.
struct WriteIntegers {
  static constexpr int kMost = 512;

  int32_t* to;
  int size;
  std::array<int32_t, kMost> values;

  int64_t count() const { return size; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t i) const {
    to[i] = values[i];
  }
};

struct ClampLengths {
  int32_t* to;
  int size;
  Integers lengths;
  int64_t steps;

  int64_t count() const { return size; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t i) const {
    to[i] = static_cast<int32_t>(std::min(std::max(lengths[i], int64_t{0}), steps));
  }
};

/// Lists the sequences with the longest first. Each counts those that come before it.
struct SortSequences {
  int32_t* order;
  int batch;
  const int32_t* lengths;

  int64_t count() const { return batch; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    const auto sequence = static_cast<int>(index);
    const int own = lengths[sequence];
    int rank = 0;
    for (int other = 0; other < batch; ++other) {
      rank += lengths[other] + (other < sequence ? 1 : 0) > own ? 1 : 0;
    }
    order[rank] = sequence;
  }
};

/// Counts the real rows before each time, up to the end.
struct CountRealRows {
  int32_t* first_slots;
  int steps, batch;
  const int32_t* lengths;

  int64_t count() const { return steps + 1; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t time) const {
    int rows = 0;
    for (int sequence = 0; sequence < batch; ++sequence) {
      rows += std::min(int{lengths[sequence]}, static_cast<int>(time));
    }
    first_slots[time] = rows;
  }
};

/// Fills a table in which each real row reads itself. Its slots are the rows of a packed batch. The
/// products of one tap read none of its other arrays.
struct ListRealRows {
  GatherTable table;
  const int32_t* first_slots;
  int steps, batch;
  const int32_t* order;

  int64_t count() const { return table.slots(); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    const auto slot = static_cast<int>(index);
    const auto has_begun = [&](int time) { return first_slots[time] <= slot; };
    const int time = count_while(steps + 1, has_begun) - 1;
    const bool is_real = time < steps;
    table.destinations[slot] = table.source(slot, 0) =
        is_real ? time * batch + order[slot - first_slots[time]] : GatherTable::kNone;
    if (slot % GatherTable::kGroupSlots == 0) {
      table.mask(slot / GatherTable::kGroupSlots, 0) = is_real ? 1 : 0;
    }
    if (slot == 0) *table.count = first_slots[steps];
  }
};

}  // namespace hotlayers::lstm_detail
