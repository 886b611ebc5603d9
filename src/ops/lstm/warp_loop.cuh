#pragma once

#include <hotlayers/context.h>

#include "ops/lstm/chunks.cuh"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/product.cuh"

// The forward loop of a layer so narrow that a warp holds all the weights of its units.
//
// Their sums then need no exchange: each lane finishes the cells that the tensor cores leave in its
// own registers. If a team has too few sequences to give every lane a cell, the product's columns
// repeat them. A step is one product, one cell and one exchange long. A `Team` has the weights, and
// makes the vectors:
//
//   kUnitsOfWarp, kMostUnits, kColumns   the units of a warp and of a block, and the sequences
//   kLaneUnits, kLaneColumns             a lane's cells, which start at its unit() and column()
//   multiply(step)                       gives their sums, once that step's vectors have come
//   send(step, hidden), flush()          by all threads, to make a step's vectors
//   drain(step)                          before the block ends, for the vectors that nobody needs

namespace hotlayers::lstm_detail {

struct TileRow {
  int unit, gate;
};

/// The two slices of a tile's weights that multiply one trip of a vector.
template <class Math>
class TripWeights {
 public:
  /// Lane (g, t) names the tile's rows g and g + 8. A GRU's gap takes another gate's weights, as
  /// the cell drops its sum.
  __device__ void load(const Recurrence& layer, int direction, int trip, TileRow low_row,
                       TileRow high_row) {
    const int units = layer.padded_units();
    const int row_packets = units * sizeof(typename Math::Element) / 16;
    const int packet = 4 * trip + threadIdx.x % 4;
    // After a conditional load the assembler would wait for its words, before it issued the next.
    const auto load_row = [&](TileRow row) {
      const int unit = direction * units + min(row.unit, units - 1);
      const int gate = gate_of(row.gate, recurrent_gap(layer.cell()));
      const int first = (unit * gates_of(layer.cell()) + gate) * row_packets;
      const uint4 words =
          __ldg(static_cast<const uint4*>(layer.weights) + first + min(packet, row_packets - 1));
      const uint32_t mask = pinned(row.unit < units && packet < row_packets ? ~0U : 0U);
      return gpu::map_words(words, [&](uint32_t word) { return as_operand<Math>(word) & mask; });
    };
    const uint4 low = load_row(low_row), high = load_row(high_row);
    slices_[0] = pinned(uint4{low.x, high.x, low.y, high.y});
    slices_[1] = pinned(uint4{low.z, high.z, low.w, high.w});
  }

  __device__ void add(float (&c)[4], int slice, uint4 packet) const {
    multiply_add<Math>(c, slices_[slice],
                       slice == 0 ? uint2{packet.x, packet.y} : uint2{packet.z, packet.w});
  }

 private:
  uint4 slices_[2];
};

/// A lane's cells of one sequence: `kWidth` neighbouring units.
template <class Math, CellKind kKind, int kWidth>
class LaneCells {
  using T = typename Math::Element;
  using Cell = CellOf<kKind, PersistentNumerics<Math>>;
  using Floats = gpu::Vector<float, kWidth>;

 public:
  using Values = gpu::Vector<T, kWidth>;
  using Sums = gpu::Vector<Gates<T>, kWidth>;

  __device__ void load(const Recurrence& layer, int direction, int sequence, int unit) {
    if (sequence >= layer.batch) return;
    const int units = layer.padded_units();
    length_ = layer.length_of(sequence);
    real_units_ = pinned(layer.units - unit);
    if (unit >= units) return;
    const int64_t at = layer.in_states(sequence, direction, units, unit);
    hidden_ = Floats::load(static_cast<float*>(layer.hidden_states) + at);
    state_ = Floats::load(static_cast<float*>(layer.cell_states) + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) biases_[i] = layer.bias_of<float>(direction, unit + i);
  }

  __device__ void store(const Recurrence& layer, int direction, int sequence, int unit) const {
    if (real_units_ <= 0) return;
    const int64_t at = layer.in_states(sequence, direction, layer.padded_units(), unit);
    hidden_.store(static_cast<float*>(layer.hidden_states) + at);
    state_.store(static_cast<float*>(layer.cell_states) + at);
  }

  __device__ int length() const { return length_; }
  __device__ Values hidden() const { return gpu::convert<T>(hidden_); }
  __device__ Values state() const { return gpu::convert<T>(state_); }

  /// Turns the input's share into the whole `sums`, and gives the output.
  __device__ Values update(int step, Sums& sums, const Gates<float>* recurrent) {
    Floats output;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Gates<float> total =
          Cell::of_input(sums[i].template as<float>()) + biases_[i] + Cell::of_hidden(recurrent[i]);
      const Cell cell(total, state_[i]);
      // A zero weight times an infinite input leaves NaN in the units of padding.
      output[i] = i < real_units_ ? cell.hidden() : 0;
      hidden_[i] = step < length_ ? output[i] : hidden_[i];
      state_[i] = step < length_ ? cell.state() : state_[i];
      sums[i] = total.template as<T>();
    }
    return gpu::convert<T>(output);
  }

 private:
  /// The units count from this lane's first.
  int length_ = 0, real_units_ = 0;
  Floats hidden_{}, state_{};
  gpu::Vector<Gates<float>, kWidth> biases_{};
};

template <class Math, class Team>
struct WarpLoopShared {
  using Rows = Chunks<typename Math::Element, Team>;
  typename Rows::Storage rows;
  typename Team::Shared team;
};

template <class Math, CellKind kKind, class Team>
__global__ void __launch_bounds__(kProductThreads, 1)
    recur_in_registers(const __grid_constant__ Wave wave, const __grid_constant__ Plan plan) {
  using Shared = WarpLoopShared<Math, Team>;
  using Cells = LaneCells<Math, kKind, Team::kLaneUnits>;
  constexpr int kOwn = Team::kLaneColumns;
  extern __shared__ __align__(16) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const Recurrence& layer = wave.layers[blockIdx.y];
  const BlockShare share(layer, plan);
  const int direction = share.direction, first_unit = share.first_unit;
  const int unit = pinned(Team::unit()), column = pinned(Team::column());
  const auto sequence_of = [&](int i) { return share.sequence_of(layer, column + i); };

  typename Shared::Rows rows(layer, share, shared.rows);
  Cells cells[kOwn];
  gpu::Vector<typename Cells::Values, kOwn> hidden;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    cells[i].load(layer, direction, sequence_of(i), first_unit + unit);
    hidden[i] = cells[i].hidden();
  }
  const Team team(layer, plan, share, shared.team);
  team.send(0, hidden);

  const auto take_step = [&](int chunk, int within) {
    const int step = chunk * kChunkSteps + within;
    auto* const gates = shared.rows.gates[chunk % 2][within] + column;
    auto* const results = shared.rows.results[within] + column;
    typename Cells::Sums sums[kOwn];
    typename Cells::Values previous[kOwn];
    const auto recurrent = team.multiply(within);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sums[i] = Cells::Sums::load(gates[i].units + unit);
      previous[i] = cells[i].state();
      hidden[i] = cells[i].update(step, sums[i], &recurrent[i]);
    }
    team.send(within + 1, hidden);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sums[i].store(gates[i].units + unit);
      previous[i].store(results[i].previous + unit);
      hidden[i].store(results[i].hidden + unit);
    }
    team.flush();
  };

  // Each warp has a lane for each sequence. The steps come in pairs, to halve the branches.
  const int longest = max(cells[0].length(), cells[kOwn - 1].length());
  const int steps = round_up(__reduce_max_sync(gpu::kFullWarp, longest), 2);
#pragma unroll 1
  for (int chunk = 0; chunk * kChunkSteps < steps; ++chunk) {
    gpu::wait_for_copies<1>();
    __syncthreads();
#pragma unroll
    for (int within = 0; within < kChunkSteps; ++within) {
      if (within % 2 == 0 && chunk * kChunkSteps + within >= steps) break;
      take_step(chunk, within);
    }
    __syncthreads();
    rows.finish(chunk);
  }
  team.drain(steps);
  gpu::wait_for_copies<0>();

#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    cells[i].store(layer, direction, sequence_of(i), first_unit + unit);
  if (!layer.is_packed) rows.clear_padding(layer.steps);
}

/// `Team<Math, kKind, kCells>` gives each lane one cell, or two if the plan has more columns.
template <template <class, CellKind, int> class Team>
void launch_warp_loop(const Context& context, const Wave& wave, const Plan& plan) {
  const Recurrence& layer = wave.layers[0];
  const auto launch = [&]<class Math, CellKind kKind, class Each>() {
    const int warps = ceil_div(std::min(plan.units, layer.units), Each::kUnitsOfWarp);
    gpu::launch(
        recur_in_registers<Math, kKind, Each>,
        {dim3(plan.teams * plan.blocks, wave.size), warps * gpu::kWarpSize,
         sizeof(WarpLoopShared<Math, Each>), context.stream, plan.blocks > 1 ? plan.blocks : 0},
        wave, plan);
  };
  const auto launch_cell = [&]<class Math, CellKind kKind>() {
    plan.columns <= Team<Math, kKind, 1>::kColumns
        ? launch.template operator()<Math, kKind, Team<Math, kKind, 1>>()
        : launch.template operator()<Math, kKind, Team<Math, kKind, 2>>();
  };
  gpu::dispatch_math(layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (sizeof(typename Math::Element) == 2 || std::is_same_v<Math, gpu::Tf32Math>) {
      layer.is_gru ? launch_cell.template operator()<Math, CellKind::kGru>()
                   : launch_cell.template operator()<Math, CellKind::kLstm>();
    }
  });
}

/// What no warp sends meets zero weights, so it only has to be finite.
template <class Vectors>
__device__ void clear_vectors(Vectors& vectors) {
  for (int i = threadIdx.x; i < sizeof(vectors) / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(&vectors)[i] = {};
  }
}

}  // namespace hotlayers::lstm_detail
