#include "core/gather_table.h"

namespace hotlayers {

void check_map_shape(const Check& check, const SparseMapShape& shape) {
  for (const int64_t rows : {shape.input_rows, shape.output_rows}) {
    check.that(rows >= 0 && rows <= GatherTable::kMaxRows, "the map has ", rows,
               " rows, expected 0 to ", GatherTable::kMaxRows);
  }
  check.that(shape.taps >= 1 && shape.taps <= GatherTable::kMaxTaps, "the map has ", shape.taps,
             " taps, expected 1 to ", GatherTable::kMaxTaps);
}

void check_map(const Check& check, const SparseMap& map) {
  check_map_shape(check, map.shape);
  if (!check.runs()) return;
  check.tensor("map.storage", map.storage, {GatherTable(map.shape).size()}, {DType::kInt32});
  check.contiguous("map.storage", map.storage);
  check.that(reinterpret_cast<uintptr_t>(map.storage.data) % 16 == 0, "map.storage starts at ",
             map.storage.data, ", expected a multiple of 16 bytes");
}

}  // namespace hotlayers
