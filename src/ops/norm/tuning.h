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
  int run = 1;
  /// What a column of all the matrices that are read takes.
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
  /// A thread has `columns` of a row, in runs of `run`.
  int run = 1, columns = 0;
  /// Of a block, and those of them that share a row.
  int threads = 0, row_threads = 0;
  /// Of a team. Several are a cluster, or else the launch is cooperative.
  int blocks = 1;
  int teams = 0;
  bool on_hopper = false;
  /// The parameters' gradients come from the rows themselves, and not from partial sums.
  bool sums_columns = false;
  /// Rows pass through a ring of stages in shared memory. With none, a team takes its rows at once,
  /// and calls those this far ahead into L2.
  int stages = 0, stage_bytes = 0, shared_bytes = 0, rows_ahead = 0;

  bool is_direct() const { return stages == 0; }
  bool is_clustered() const { return on_hopper && blocks > 1; }
};

std::ostream& operator<<(std::ostream& out, const Config& config);

inline constexpr int kMaxThreads = 512;
inline constexpr int kGeneralThreads = 256;
/// The most that a kernel which `sums_columns` takes.
inline constexpr int kFewRows = 256;
/// What a thread has of a row. A direct kernel has few, 24 or 32. One with stages has the usual, or
/// few in the backward pass of aligned rows.
inline constexpr int kFewColumns = 8, kUsualColumns = 16;

/// The free choices of a resident kernel.
struct Shape {
  int columns;
  /// A wider row takes several blocks. Narrower ones share a block of about this size.
  int threads;
  /// None is for the forward pass of aligned rows that one block holds.
  int stages = 0;
  /// For each multiprocessor, if there are stages. More than fit wait their turn.
  int threads_launched = 0;
};

/// Nothing, if the card cannot run it.
std::optional<Config> resident_config(const Problem& problem, const Shape& shape,
                                      const DeviceFacts& device, bool portable);
Config general_config(const Problem& problem, const DeviceFacts& device);

/// The shipped rules.
Config choose_config(const Problem& problem, const DeviceFacts& device, bool portable);

}  // namespace hotlayers::norms
