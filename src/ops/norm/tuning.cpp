#include "ops/norm/tuning.h"

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <initializer_list>
#include <ostream>
#include <span>

namespace hotlayers::norms {
namespace {

constexpr int kMostMatrices = 3;

using List = std::initializer_list<const Rows*>;

Problem describe(const Task& task, bool backward, List read, List written, List parameters) {
  Problem problem{backward, task.input.dtype == DType::kFloat64, task.rows, task.width};
  for (const Rows* rows : read) {
    if (!*rows) continue;
    problem.read_bytes += size_of(rows->dtype);
    for (const Rows* other : written) problem.in_place |= other->data == rows->data;
  }

  const auto allows = [&](int vector_width) {
    const auto is_aligned = [&](const Rows* rows) {
      const auto bytes = static_cast<uintptr_t>(std::min(vector_width * size_of(rows->dtype), 16));
      return !*rows || (rows->column_stride == 1 && rows->row_stride % vector_width == 0 &&
                        reinterpret_cast<uintptr_t>(rows->data) % bytes == 0);
    };
    const auto moves_at_once = [&](const Rows* rows) {
      return is_aligned(rows) && (!*rows || vector_width * size_of(rows->dtype) <= 16);
    };
    return task.width % vector_width == 0 && std::ranges::all_of(read, moves_at_once) &&
           std::ranges::all_of(written, moves_at_once) &&
           std::ranges::all_of(parameters, is_aligned);
  };
  if (allows(4)) problem.vector_width = allows(8) ? 8 : 4;
  return problem;
}

/// The threads that share a row are a power of two, or whole warps.
int64_t count_row_threads(int64_t width, int columns) {
  const int64_t threads = ceil_div(width, columns);
  return threads > 32 ? round_up(threads, 32)
                      : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(threads)));
}

/// The first rule of a table whose `width` is at least the row's applies.
struct Rule {
  int64_t width;
  Shape shape;
};

// The winners on an H100, in bfloat16. Blocks that come and go are the fastest, but a cluster takes
// long to start, and in the backward pass each block leaves partial sums.
constexpr std::array<Rule, 6> kForwardRules{{
    {48, {8, 128}},
    {128, {24, 128}},
    {1024, {32, 128}},
    {8192, {32, 512}},
    {32768, {16, 256, 3, 512}},
    {INT64_MAX, {16, 512, 3, 512}},
}};
constexpr std::array<Rule, 5> kBackwardRules{{
    {256, {8, 256, 2, 768}},
    {1024, {16, 256, 2, 512}},
    {8192, {16, 512, 3, 512}},
    {65536, {16, 256, 2, 512}},
    {INT64_MAX, {16, 512, 2, 512}},
}};

/// Such rows are bound by instructions, so idle columns cost time, and so does a lone block.
Shape unaligned_shape(const Problem& problem, int threads, bool has_clusters) {
  const int64_t fewer = count_row_threads(problem.width, kMoreColumns);
  // Fewer threads than a warp would store too little at a time. The backward pass lacks registers.
  const bool takes_more =
      !problem.backward && fewer >= 32 && fewer < count_row_threads(problem.width, kUsualColumns);
  if (has_clusters && problem.width <= 8192) threads = std::min(threads, 256);
  return {takes_more ? kMoreColumns : kUsualColumns, threads, 3, 512};
}

Shape choose_shape(const Problem& problem, bool has_clusters) {
  const auto rules = problem.backward ? std::span<const Rule>(kBackwardRules) : kForwardRules;
  Shape shape = std::ranges::lower_bound(rules, problem.width, {}, &Rule::width)->shape;
  if (problem.width > 8192 && !has_clusters) shape.threads = kMaxThreads;
  if (problem.vector_width == 1) return unaligned_shape(problem, shape.threads, has_clusters);

  const int64_t elements = problem.rows * problem.width;
  if (!problem.backward) {
    // A row costs a thread about as much again as 16 columns do.
    const auto cost = [&](int columns) {
      return count_row_threads(problem.width, columns) * (columns + 16);
    };
    if (shape.columns == 32 && cost(24) < cost(32)) shape.columns = 24;
    // A small call ends sooner if more threads share it.
    if (problem.width <= 4096 && elements <= 1 << 20) shape.columns = kFewColumns;
    return shape;
  }
  // Fewer threads suffice where there is little to read, or where each reads a lot.
  const bool is_small = elements <= 1 << 22;
  if (problem.width <= 4096 && (is_small || problem.read_bytes >= 8)) {
    return {kUsualColumns, 256, 2, 256};
  }
  if (is_small) shape.threads_launched = 512;
  return shape;
}

bool has_few_rows(const Problem& problem) {
  return problem.rows > 0 && problem.rows <= kFewRows && problem.width <= 16384 &&
         problem.rows * problem.width <= 1 << 20;
}

}  // namespace

Problem problem_of(const Forward& task) {
  return describe(task, false, {&task.input, &task.residual}, {&task.sum, &task.output},
                  {&task.weight, &task.bias});
}

Problem problem_of(const Backward& task) {
  Problem problem = describe(task, true, {&task.input, &task.output_grad, &task.sum_grad},
                             {&task.input_grad, &task.residual_grad}, {&task.weight});
  for (const Rows& gradient : {task.weight_grad, task.bias_grad}) {
    problem.in_place |=
        gradient && (gradient.data == task.mean || gradient.data == task.inverse_deviation);
  }
  return problem;
}

std::ostream& operator<<(std::ostream& out, const Config& config) {
  if (config.kernel == Config::Kernel::kGeneral) return out << "general";
  return out << "resident, " << config.blocks << (config.is_clustered() ? " clustered" : "")
             << " x " << config.row_threads << " of " << config.threads << " threads x "
             << config.columns << " columns by " << config.vector_width << ", " << config.stages
             << " stages, " << config.teams << " teams"
             << (config.sums_columns ? ", sums columns" : "");
}

std::optional<Config> resident_config(const Problem& problem, const Shape& shape,
                                      const DeviceFacts& device, bool portable) {
  const int64_t blocks = ceil_div(problem.width, shape.threads * shape.columns);
  if (problem.is_double || blocks == 0 || blocks > device.multiprocessors) return std::nullopt;
  Config config{Config::Kernel::kResident, problem.vector_width, shape.columns};
  config.blocks = static_cast<int>(blocks);
  config.row_threads =
      static_cast<int>(count_row_threads(ceil_div(problem.width, blocks), shape.columns));
  // The forward pass sums some rows twice, so rows that need a barrier cannot share a block.
  const bool alone = blocks > 1 || (!problem.backward && config.row_threads > 32);
  const int rows_at_once = alone ? 1 : shape.threads / config.row_threads;
  config.threads = rows_at_once * config.row_threads;

  // At its end the backward pass adds up its threads' sums in the same memory.
  const int elements = config.threads * config.columns;
  config.stages = shape.stages;
  config.stage_bytes = elements * problem.read_bytes;
  if (problem.vector_width == 1) {  // Each group has a spare unit for each matrix.
    config.stage_bytes += config.threads / std::min(config.row_threads, 32) * 16 * kMostMatrices;
  }
  config.shared_bytes =
      std::max(config.stages * config.stage_bytes, problem.backward ? elements * 4 : 0);
  constexpr int kStaticBytes = 1024;
  if (config.shared_bytes + kStaticBytes > device.shared_bytes_per_block) return std::nullopt;

  const int per_multiprocessor = std::max(shape.threads_launched / config.threads, 1);
  int64_t teams = int64_t{device.multiprocessors} * per_multiprocessor;
  config.on_hopper = uses_hopper_path(device, portable);
  if (config.is_direct()) {
    constexpr int kBytesAhead = 40 * 1024;  // For each multiprocessor.
    teams = INT_MAX;
    config.rows_ahead = static_cast<int>(ceil_div(int64_t{device.multiprocessors} * kBytesAhead,
                                                  problem.width * problem.read_bytes));
  } else if (blocks > 1) {
    const bool fits = config.on_hopper && blocks <= DeviceFacts::kMaxClusterSize;
    const int clusters = fits ? device.resident_clusters.at(blocks) : 0;
    config.on_hopper = clusters > 0;
    teams = clusters > 0 ? clusters * per_multiprocessor : device.multiprocessors / blocks;
  }
  config.teams = static_cast<int>(std::min(teams, ceil_div(problem.rows, rows_at_once)));
  return config;
}

Config general_config(const Problem& problem, const DeviceFacts& device) {
  // Enough blocks to fill the card, but few enough that each can add up its row's.
  const int64_t blocks = std::clamp<int64_t>(problem.width / 4096, 1, kGeneralThreads);
  const int64_t teams = ceil_div(8 * device.multiprocessors, problem.width / kGeneralThreads + 1);
  return {.blocks = static_cast<int>(blocks),
          .teams = static_cast<int>(std::min(teams, problem.rows))};
}

std::array<Config, 2> hungriest_configs(const Problem& problem) {
  // Teams that meet in memory must all be resident, with a block on each multiprocessor.
  Config resident{Config::Kernel::kResident};
  resident.blocks = kLargestCard.multiprocessors;
  resident.teams = 1;
  return {general_config(problem, kLargestCard), resident};
}

Config choose_config(const Problem& problem, const DeviceFacts& device, bool portable) {
  Shape shape = choose_shape(problem, uses_hopper_path(device, portable));
  // Where shared memory is short, a stage goes first, and then the size of a block.
  while (shape.threads >= 128) {
    if (auto config = resident_config(problem, shape, device, portable)) {
      config->sums_columns =
          problem.backward && config->on_hopper && has_few_rows(problem) && !problem.in_place;
      return *config;
    }
    shape.stages > 2 ? --shape.stages : shape.threads /= 2;
  }
  return general_config(problem, device);
}

}  // namespace hotlayers::norms
