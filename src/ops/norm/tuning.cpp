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

using List = std::initializer_list<const Rows*>;

Traits describe(const Problem& problem, bool backward, List read, List written, List parameters) {
  Traits traits{backward, problem.input.dtype == DType::kFloat64, problem.rows, problem.width};
  for (const Rows* rows : read) {
    if (!*rows) continue;
    traits.read_bytes += size_of(rows->dtype);
    for (const Rows* other : written) traits.in_place |= other->data == rows->data;
  }

  const auto allows = [&](int run) {
    const auto is_aligned = [&](const Rows* rows) {
      const auto bytes = static_cast<uintptr_t>(std::min(run * size_of(rows->dtype), 16));
      return !*rows || (rows->column_stride == 1 && rows->row_stride % run == 0 &&
                        reinterpret_cast<uintptr_t>(rows->data) % bytes == 0);
    };
    const auto moves_at_once = [&](const Rows* rows) {
      return is_aligned(rows) && (!*rows || run * size_of(rows->dtype) <= 16);
    };
    return problem.width % run == 0 && std::ranges::all_of(read, moves_at_once) &&
           std::ranges::all_of(written, moves_at_once) &&
           std::ranges::all_of(parameters, is_aligned);
  };
  if (allows(4)) traits.run = allows(8) ? 8 : 4;
  return traits;
}

/// The threads that share a row are a power of two, or whole warps.
int64_t count_row_threads(int64_t width, int columns) {
  const int64_t threads = ceil_div(width, columns);
  return threads > 32 ? round_up(threads, 32)
                      : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(threads)));
}

/// For rows up to `width`, in the order of the table.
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

Shape choose_shape(const Traits& traits, bool has_clusters) {
  const auto rules = traits.backward ? std::span<const Rule>(kBackwardRules) : kForwardRules;
  Shape shape = std::ranges::lower_bound(rules, traits.width, {}, &Rule::width)->shape;
  if (traits.width > 8192 && !has_clusters) shape.threads = kMaxThreads;
  if (traits.run == 1) return {kUsualColumns, shape.threads, std::max(shape.stages, 2), 512};

  const int64_t elements = traits.rows * traits.width;
  if (!traits.backward) {
    // A row costs a thread about as much again as 16 columns do.
    const auto cost = [&](int columns) {
      return count_row_threads(traits.width, columns) * (columns + 16);
    };
    if (shape.columns == 32 && cost(24) < cost(32)) shape.columns = 24;
    // A small call ends sooner if more threads share it.
    if (traits.width <= 4096 && elements <= 1 << 20) shape.columns = kFewColumns;
    return shape;
  }
  // Fewer threads suffice where there is little to read, or where each reads a lot.
  const bool is_small = elements <= 1 << 22;
  if (traits.width <= 4096 && (is_small || traits.read_bytes >= 8)) {
    return {kUsualColumns, 256, 2, 256};
  }
  if (is_small) shape.threads_launched = 512;
  return shape;
}

bool has_few_rows(const Traits& traits) {
  return traits.rows > 0 && traits.rows <= kFewRows && traits.width <= 16384 &&
         traits.rows * traits.width <= 1 << 20;
}

}  // namespace

Traits traits_of(const Forward& problem) {
  return describe(problem, false, {&problem.input, &problem.residual},
                  {&problem.sum, &problem.output}, {&problem.weight, &problem.bias});
}

Traits traits_of(const Backward& problem) {
  Traits traits = describe(problem, true, {&problem.input, &problem.output_grad, &problem.sum_grad},
                           {&problem.input_grad, &problem.residual_grad}, {&problem.weight});
  for (const Rows& gradient : {problem.weight_grad, problem.bias_grad}) {
    traits.in_place |=
        gradient && (gradient.data == problem.mean || gradient.data == problem.inverse_deviation);
  }
  return traits;
}

std::ostream& operator<<(std::ostream& out, const Config& config) {
  if (config.kernel == Config::Kernel::kGeneral) return out << "general";
  return out << "resident, " << config.blocks << (config.is_clustered() ? " clustered" : "")
             << " x " << config.row_threads << " of " << config.threads << " threads x "
             << config.columns << " columns by " << config.run << ", " << config.stages
             << " stages, " << config.teams << " teams"
             << (config.sums_columns ? ", sums columns" : "");
}

std::optional<Config> resident_config(const Traits& traits, const Shape& shape,
                                      const DeviceFacts& device, bool portable) {
  const int64_t blocks = ceil_div(traits.width, shape.threads * shape.columns);
  if (traits.is_double || blocks == 0 || blocks > device.multiprocessors) return std::nullopt;
  Config config{Config::Kernel::kResident, traits.run, shape.columns};
  config.blocks = static_cast<int>(blocks);
  config.row_threads =
      static_cast<int>(count_row_threads(ceil_div(traits.width, blocks), shape.columns));
  // The forward pass sums some rows twice, so rows that need a barrier cannot share a block.
  const bool alone = blocks > 1 || (!traits.backward && config.row_threads > 32);
  const int rows_at_once = alone ? 1 : shape.threads / config.row_threads;
  config.threads = rows_at_once * config.row_threads;

  // At its end the backward pass adds up its threads' sums in the same memory.
  const int elements = config.threads * config.columns;
  config.stages = shape.stages;
  config.stage_bytes = traits.run == 1 ? 0 : elements * traits.read_bytes;
  config.shared_bytes =
      std::max(config.stages * config.stage_bytes, traits.backward ? elements * 4 : 0);
  constexpr int kStaticBytes = 1024;
  if (config.shared_bytes + kStaticBytes > device.shared_bytes_per_block) return std::nullopt;

  const int per_multiprocessor = std::max(shape.threads_launched / config.threads, 1);
  int64_t teams = int64_t{device.multiprocessors} * per_multiprocessor;
  config.on_hopper = uses_hopper_path(device, portable);
  if (config.is_direct()) {
    constexpr int kBytesAhead = 40 * 1024;  // For each multiprocessor.
    teams = INT_MAX;
    config.rows_ahead = static_cast<int>(
        ceil_div(int64_t{device.multiprocessors} * kBytesAhead, traits.width * traits.read_bytes));
  } else if (blocks > 1) {
    const bool fits = config.on_hopper && blocks <= DeviceFacts::kMaxClusterSize;
    const int clusters = fits ? device.resident_clusters.at(blocks) : 0;
    config.on_hopper = clusters > 0;
    teams = clusters > 0 ? clusters * per_multiprocessor : device.multiprocessors / blocks;
  }
  config.teams = static_cast<int>(std::min(teams, ceil_div(traits.rows, rows_at_once)));
  return config;
}

Config general_config(const Traits& traits, const DeviceFacts& device) {
  // Enough blocks to fill the card, but few enough that each can add up its row's.
  const int64_t blocks = std::clamp<int64_t>(traits.width / 4096, 1, kGeneralThreads);
  const int64_t teams = ceil_div(8 * device.multiprocessors, traits.width / kGeneralThreads + 1);
  return {.blocks = static_cast<int>(blocks),
          .teams = static_cast<int>(std::min(teams, traits.rows))};
}

Config choose_config(const Traits& traits, const DeviceFacts& device, bool portable) {
  Shape shape = choose_shape(traits, uses_hopper_path(device, portable));
  // Where shared memory is short, a stage goes first, and then the size of a block.
  while (shape.threads >= 128) {
    if (auto config = resident_config(traits, shape, device, portable)) {
      config->sums_columns =
          traits.backward && config->on_hopper && has_few_rows(traits) && !traits.in_place;
      return *config;
    }
    shape.stages > 2 ? --shape.stages : shape.threads /= 2;
  }
  return general_config(traits, device);
}

}  // namespace hotlayers::norms
