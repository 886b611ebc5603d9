#pragma once

#include <iosfwd>
#include <optional>

#include "core/device.h"
#include "ops/norm/task.h"

namespace hotlayers::norms {

/// What the choice of a kernel depends on.
struct Problem {
  bool backward = false, is_double = false;
  int64_t rows = 0, width = 0;
  /// The neighbouring columns that a thread can move at once: 8 of aligned 16-bit rows, 4 of other
  /// aligned rows, or 1.
  int vector_width = 1;
  /// The bytes of one element, summed over all the matrices that are read.
  int read_bytes = 0;
  /// A matrix or a statistic that is read is also written.
  bool in_place = false;
};

Problem problem_of(const Forward& task);
Problem problem_of(const Backward& task);

/// A *team* of blocks takes a row at a time, or a single block takes several.
struct Config {
  /// The resident kernel reads a row once, into registers. The general one is for float64, and
  /// for rows that the chip cannot hold.
  enum class Kernel { kResident, kGeneral };

  Kernel kernel = Kernel::kGeneral;
  /// A thread has `columns` of a row, in vectors of `vector_width`.
  int vector_width = 1, columns = 0;
  /// The threads of a block, and how many of them share a row.
  int threads = 0, row_threads = 0;
  /// The blocks of a team. Several form a cluster, or else the launch is cooperative.
  int blocks = 1;
  int teams = 0;
  bool on_hopper = false;
  /// The parameters' gradients come from the rows themselves, and not from partial sums.
  bool sums_columns = false;
  /// Rows pass through a ring of stages in shared memory. With none, a team takes its rows at once,
  /// and prefetches those `rows_ahead` further on into L2.
  int stages = 0, stage_bytes = 0, shared_bytes = 0, rows_ahead = 0;

  bool is_direct() const { return stages == 0; }
  bool is_clustered() const { return on_hopper && blocks > 1; }
};

std::ostream& operator<<(std::ostream& out, const Config& config);

inline constexpr int kMaxThreads = 512;
inline constexpr int kGeneralThreads = 256;
/// The most rows that a config with `sums_columns` takes.
inline constexpr int kFewRows = 256;
/// A thread's columns of a row. A direct kernel has 8, 24 or 32. One with stages has 16, or else 8
/// in the backward pass of aligned rows, or 20 in the forward pass of unaligned rows of whole
/// warps.
inline constexpr int kFewColumns = 8, kUsualColumns = 16, kMoreColumns = 20;

/// The free choices of a resident kernel.
struct Shape {
  int columns;
  /// A wider row takes several blocks. Narrower ones share a block of about this size.
  int threads;
  /// 0 stages select the direct kernel, for the forward pass of aligned rows that one block holds.
  int stages = 0;
  /// The threads for each multiprocessor, if there are stages. Those that do not fit wait.
  int threads_launched = 0;
};

/// Returns nothing if the card cannot run that shape.
std::optional<Config> resident_config(const Problem& problem, const Shape& shape,
                                      const DeviceFacts& device, bool portable);
Config general_config(const Problem& problem, const DeviceFacts& device);

/// No card's forward pass needs more workspace than one of these does. They are not to be run.
std::array<Config, 2> hungriest_configs(const Problem& problem);

/// The shipped rules.
Config choose_config(const Problem& problem, const DeviceFacts& device, bool portable);

}  // namespace hotlayers::norms
