#include "ops/conv2d/tuning.h"

#include <algorithm>
#include <utility>

#include "gpu/costs.h"

namespace hotlayers::conv {
namespace {

using gpu::GemmConfig;
using gpu::WeightGradConfig;

/// Lower is better: first by path, then by an estimate of the time.
using Rank = std::pair<bool, double>;

std::optional<TapTable> hopper_table(const Problem& problem, const DeviceFacts& device,
                                     bool portable) {
  if (!uses_hopper_path(device, portable) || size_of(problem.dtype) != 2) return {};
  return TapTable::of(Walk(problem));
}

/// The table of the walk with gaps, if a row of taps can share a panel.
std::optional<TapTable> halo_table(const Problem& problem) {
  const Axis& x = problem.x;
  const bool has_phases = problem.is_transposed() && problem.y.stride > 1;
  const double most_slots = 1.0 * problem.images * std::max(problem.y.input, problem.y.output) *
                            (std::max(x.input, x.output) + kHaloPixels);
  if (x.kernel != kRowTaps || x.stride > 1 || x.dilation > kHaloPixels / (kRowTaps - 1) ||
      has_phases || most_slots > INT_MAX / 2) {
    return {};
  }
  return TapTable::of(Walk(problem, true));
}

/// The cycles of an H100's multiprocessor for a product of depth 1, or for loading from L2 the
/// elements that it takes.
double product_cycles(int rows, int columns, double loaded) {
  return std::max(rows * columns / 2048.0, loaded * 2 / 48);
}

Rank rank(const ConvPlan& plan, const DeviceFacts& device) {
  const Problem& problem = plan.problem;
  if (const auto* config = std::get_if<HopperConfig>(&plan.config)) {
    const int waves =
        ceil_div(ceil_div(problem.target_channels(), config->channels), device.multiprocessors);
    const int tiles = ceil_div(Walk(problem, config->shares_rows).slots(), config->pixels);
    const double loaded = config->channels + 1.0 * config->panel_pixels() / config->panel_taps();
    return {false, product_cycles(config->channels, config->pixels, loaded) * waves *
                       ceil_div(tiles, plan.pixel_blocks)};
  }
  const int slots = Walk(problem).slots();
  const int source_bytes = problem.source_channels() * size_of(problem.dtype);
  return {true, gpu::streamed_cost(std::get<GemmConfig>(plan.config), slots, source_bytes,
                                   problem.target_channels(), device)};
}

Rank rank(const WeightGradPlan& plan, const DeviceFacts& device) {
  const GradSplit& split = plan.split;
  if (const auto* portable = std::get_if<WeightGradConfig>(&plan.config)) {
    return {true, gpu::weight_grad_cost(*portable, split.tiles(), device)};
  }
  int step_pixels = HaloGradConfig::kStepPixels;
  double loaded = HaloGradConfig::kStageBytes / 2.0 / step_pixels;
  if (const auto* config = std::get_if<HopperGradConfig>(&plan.config)) {
    step_pixels = config->step_pixels;
    loaded = split.tile_inputs + split.tile_outputs;
  }
  // Partial sums are written, and read again, at about 16 bytes a cycle.
  const double partials = static_cast<double>(split.partial_offset(split.blocks(), split.tiles())) /
                          device.multiprocessors / (plan.leaves_partial_sums() ? 2 : 8);
  // The tensor cores idle between a lone consumer's steps, and while a block changes its tile.
  const double waves = ceil_div(split.blocks(), device.multiprocessors) *
                       (plan.consumers == 1 ? 1.1 : 1) * (split.crosses_tiles() ? 1.12 : 1);
  return {false, partials + waves * static_cast<double>(split.block_steps) * step_pixels *
                                product_cycles(split.tile_inputs, split.tile_outputs, loaded)};
}

/// Cuts the gradient into tiles, and leaves the blocks to be dealt.
GradSplit tiling(const Problem& problem, int tile_inputs, int tile_outputs, int panel,
                 int step_pixels) {
  const int tap_inputs = round_up(problem.inputs, panel);
  return {tile_inputs,
          tile_outputs,
          tap_inputs,
          ceil_div(problem.taps() * tap_inputs, tile_inputs),
          ceil_div(problem.outputs, tile_outputs),
          std::max(1, ceil_div(problem.output_pixels(), step_pixels))};
}

GradSplit halo_tiling(const Problem& problem) {
  return {problem.taps() * 64,
          64,
          64,
          ceil_div(problem.inputs, 64),
          ceil_div(problem.outputs, 64),
          ceil_div(Walk(problem, true).slots(), HaloGradConfig::kStepPixels)};
}

/// Each tile has blocks of its own. All tiles then pass the same pixels together, and share L2.
GradSplit split_by_tile(GradSplit split, int blocks) {
  constexpr int kLeastSteps = 4;
  const int parts = std::max(1, blocks / split.tiles());
  split.block_steps = std::max(ceil_div(split.steps, parts), kLeastSteps);
  split.tile_stride = round_up(split.steps, split.block_steps);
  return split;
}

bool stays_in_l2(const Problem& problem) {
  const double inputs = 1.0 * problem.images * problem.y.input * problem.x.input * problem.inputs;
  return 2 * (inputs + 1.0 * problem.output_pixels() * problem.outputs) < 32e6;
}

/// It leaves no multiprocessor idle, but each block is at other pixels.
GradSplit split_evenly(GradSplit split, int blocks) {
  split.tile_stride = split.steps;
  split.block_steps = ceil_div(int64_t{split.tiles()} * split.steps, blocks);
  return split;
}

template <class Plan>
Plan best_of(const std::vector<Plan>& plans, const DeviceFacts& device) {
  return std::ranges::min(plans, {}, [&](const Plan& plan) { return rank(plan, device); });
}

std::ostream& operator<<(std::ostream& out, const Axis& axis) {
  return out << axis.input << " (kernel " << axis.kernel << ", stride " << axis.stride
             << ", padding " << axis.padding << ", dilation " << axis.dilation << ')';
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  constexpr std::array kPasses{"forward", "input gradient", "weight gradient"};
  return out << kPasses.at(static_cast<size_t>(problem.pass)) << " of " << problem.images << " x "
             << problem.y << " x " << problem.x << ", " << problem.inputs << " to "
             << problem.outputs << " channels, " << problem.dtype;
}

std::ostream& operator<<(std::ostream& out, const ConvPlan& plan) {
  const auto* config = std::get_if<HopperConfig>(&plan.config);
  if (config == nullptr) return out << std::get<GemmConfig>(plan.config);
  return out << "hopper " << config->channels << 'x' << config->pixels
             << (config->shares_rows ? " with a halo" : "");
}

std::ostream& operator<<(std::ostream& out, const WeightGradPlan& plan) {
  const GradSplit& split = plan.split;
  return out << (plan.consumers > 0 ? "hopper " : "portable ") << split.tile_inputs << 'x'
             << split.tile_outputs << " by " << plan.consumers << ", " << split.tiles()
             << " tiles on " << split.blocks() << " blocks"
             << (plan.leaves_partial_sums() ? "" : " that finish");
}

std::vector<ConvPlan> candidate_conv_plans(const Problem& problem, const DeviceFacts& device,
                                           bool portable) {
  const Problem seen = folded(problem);
  std::vector<ConvPlan> plans;
  for (const GemmConfig& config : gpu::kGemmConfigs) {
    if (serves_dense(config) && size_of(seen.dtype) <= config.max_element_bytes) {
      plans.push_back({seen, config});
    }
  }
  const auto plain = hopper_table(seen, device, portable);
  if (!plain) return plans;
  for (const HopperConfig& config : kHopperConfigs) {
    const auto table = config.shares_rows ? halo_table(seen) : plain;
    if (!table) continue;
    const int channel_tiles = ceil_div(seen.target_channels(), config.channels);
    const int blocks = std::clamp(device.multiprocessors / channel_tiles, 1,
                                  ceil_div(Walk(seen, config.shares_rows).slots(), config.pixels));
    plans.push_back({seen, config, blocks, *table});
  }
  return plans;
}

std::vector<WeightGradPlan> candidate_weight_grad_plans(const Problem& problem,
                                                        const DeviceFacts& device, bool portable) {
  const Problem seen = folded(problem);
  const int element_bytes = size_of(seen.dtype);
  std::vector<WeightGradPlan> plans;
  for (const WeightGradConfig& config : gpu::kWeightGradConfigs) {
    if (!serves_dense(config) || element_bytes > config.max_element_bytes) continue;
    const GradSplit tiles =
        tiling(seen, config.tile, config.tile, config.tile, config.pairs(element_bytes));
    plans.push_back(
        {seen, config, split_by_tile(tiles, 2 * device.multiprocessors * config.blocks_per_sm)});
  }
  const auto table = hopper_table(seen, device, portable);
  if (!table) return plans;
  const auto add_splits = [&](const WeightGradPlan& plan) {
    plans.emplace_back(plan).split = split_by_tile(plan.split, device.multiprocessors);
    if (stays_in_l2(seen)) {
      plans.emplace_back(plan).split = split_evenly(plan.split, device.multiprocessors);
    }
  };
  for (const HopperGradConfig& config : kHopperGradConfigs) {
    for (int consumers = 1; consumers <= HopperGradConfig::kMaxConsumers; ++consumers) {
      const GradSplit tiles =
          tiling(seen, consumers * config.panels * 64, config.outputs, 64, config.step_pixels);
      const int stages = std::min(kMaxStages, (device.shared_bytes_per_block - kHopperSpareBytes) /
                                                  config.stage_bytes(consumers));
      add_splits({seen, config, tiles, consumers, stages, *table});
    }
  }
  const auto halo = halo_table(seen);
  if (!halo || seen.y.kernel != kRowTaps) return plans;
  const GradSplit tiles = halo_tiling(seen);
  add_splits({seen, HaloGradConfig{}, tiles, kRowTaps, HaloGradConfig::kStages, *halo});
  // Larger clusters would leave multiprocessors idle.
  const GradSplit pairs =
      split_by_tile(tiles, 2 * std::min(tiles.tiles(), device.resident_clusters[2]));
  if (device.resident_clusters[2] > 0) {
    plans.push_back({seen, HaloGradConfig{pairs.blocks() / pairs.tiles()}, pairs, kRowTaps,
                     HaloGradConfig::kStages, *halo});
  }
  return plans;
}

ConvPlan plan_conv(const Problem& problem, const DeviceFacts& device, bool portable) {
  return best_of(candidate_conv_plans(problem, device, portable), device);
}

WeightGradPlan plan_weight_grad(const Problem& problem, const DeviceFacts& device, bool portable) {
  return best_of(candidate_weight_grad_plans(problem, device, portable), device);
}

std::optional<PointwisePlan> plan_pointwise(const Problem& problem, const DeviceFacts& device,
                                            bool portable) {
  const Fold pixels = Fold::none(problem.y.input, problem.x.input);
  if (problem.y != pixels.y || problem.x != pixels.x || !hopper_table(problem, device, portable)) {
    return {};
  }
  // Each tile of inputs loads and transforms the outputs again, which must stay faster than memory.
  const auto repeated = [&](const PointwiseConfig& config) {
    const int tiles = ceil_div(problem.inputs, config.inputs);
    const bool fits =
        problem.outputs <= config.outputs && tiles <= std::min(4, device.multiprocessors);
    return fits ? tiles * config.outputs : INT_MAX;
  };
  const PointwiseConfig config = std::ranges::min(kPointwiseConfigs, {}, repeated);
  if (repeated(config) > 1024) return {};
  const int tiles = ceil_div(problem.inputs, config.inputs);
  const int shares = std::min(device.multiprocessors / tiles,
                              ceil_div(problem.output_pixels(), config.step_pixels));
  // As far as the partial sums go, each block has one step of its tile.
  return {{config,
           {config.inputs, config.outputs, tiles * config.inputs, tiles, 1, shares, shares, 1}}};
}

}  // namespace hotlayers::conv
