#pragma once

#include <hotlayers/context.h>

#include <cuda/std/bit>

#include "ops/lstm/cells.cuh"
#include "ops/lstm/product.cuh"

// The persistent kernel. Its `Exchange` carries each cell's message to all the blocks of the team:
//
//   send(step, tile, column, unit, message)  by all the lanes of a warp, for neighbouring units
//   flush(step, tile)                        by the block, after that tile's sends
//   receive(step, tile)                      by the block: waits, and returns the tile's vectors

namespace hotlayers::recurrent {

struct Launch {
  int first_team = 0;
  std::byte* ring = nullptr;
};

/// Gives every lane the 16 bytes of neighbouring messages that its own is a part of.
template <class Message>
__device__ uint4 gather_packet(const Message& message) {
  constexpr int kWords = sizeof(Message) < 4 ? 1 : sizeof(Message) / 4;
  gpu::Vector<uint32_t, kWords> mine;
  if constexpr (sizeof(Message) == 2) {
    const uint32_t half = cuda::std::bit_cast<uint16_t>(message);
    mine[0] = half | __shfl_down_sync(gpu::kFullWarp, half, 1) << 16;
  } else {
    mine = cuda::std::bit_cast<decltype(mine)>(message);
  }
  const auto word = [&](int i) {
    if constexpr (kWords == 4) return mine[i];
    return __shfl_sync(gpu::kFullWarp, mine[i % kWords], i * 4 / sizeof(Message),
                       16 / sizeof(Message));
  };
  return {word(0), word(1), word(2), word(3)};
}

template <class Math, class Message>
__device__ Message rounded(const Message& message) {
  if constexpr (sizeof(typename Math::Element) == 2) {
    return message;
  } else {
    auto words = cuda::std::bit_cast<gpu::Vector<uint32_t, sizeof(Message) / 4>>(message);
#pragma unroll
    for (uint32_t& word : words.values) word = as_operand<Math>(word);
    return cuda::std::bit_cast<Message>(words);
  }
}

template <class Math, Pass kPass, class Exchange>
__global__ void __launch_bounds__(kThreads, 1)
    recur(const __grid_constant__ Recurrence layer, const __grid_constant__ Plan plan,
          Launch launch) {
  using Cell = std::conditional_t<kPass == Pass::kForward, ForwardCell<Math>, BackwardCell<Math>>;
  using Sum = typename Product<Math, kPass>::Sum;
  extern __shared__ __align__(16) std::byte shared[];

  const int team = launch.first_team + blockIdx.x / plan.blocks;
  const int direction = team % layer.directions;
  const int first_sequence = team / layer.directions * plan.tiles * plan.columns;
  const int first_unit = blockIdx.x % plan.blocks * plan.units;
  const int unit = threadIdx.x % plan.units;

  // The padding of the vectors meets zero weights, so it only has to be finite.
  for (int at = plan.vectors_at + threadIdx.x * 16; at < plan.sums_at; at += kThreads * 16) {
    *reinterpret_cast<uint4*>(shared + at) = {};
  }
  const Product<Math, kPass> product(layer, plan, direction, first_unit, shared);
  const Exchange exchange(plan, launch, shared);

  static_assert(kMaxRounds == 2);
  Cell cells[kMaxRounds] = {{layer, direction, first_unit + unit},
                            {layer, direction, first_unit + unit}};
  const int first_column = threadIdx.x / plan.units;
  const int round_columns = kThreads / plan.units;
  const int warp_column = __shfl_sync(gpu::kFullWarp, first_column, 0);
  const int rounds = max(ceil_div(plan.columns - warp_column, round_columns), 0);
  const auto for_each_cell = [&](auto&& body) {
#pragma unroll
    for (int round = 0; round < kMaxRounds; ++round) {
      if (round >= rounds) break;
      body(cells[round], first_column + round * round_columns, round);
    }
  };
  const auto parked = [&](int tile, int round) -> CellState& {
    auto* states = reinterpret_cast<CellState*>(shared + plan.states_at);
    return states[(tile * plan.rounds + round) * kThreads + threadIdx.x];
  };

  // Last to first, so that the first tile's states stay in registers.
  for (int tile = plan.tiles - 1; tile >= 0; --tile) {
    for_each_cell([&](Cell& cell, int column, int round) {
      cell.sequence =
          column < plan.columns ? first_sequence + tile * plan.columns + column : layer.batch;
      cell.load_state();
      if (plan.tiles > 1) parked(tile, round) = cell.state;
      exchange.send(0, tile, column, first_unit + unit, rounded<Math>(cell.first_message()));
    });
    exchange.flush(0, tile);
  }
  for_each_cell([&](Cell& cell, int, int) { cell.fetch(0); });

  // One product more than there are steps: the backward pass needs it for the initial state.
  int sums_offset = 0;
  for (int step = 0, tile = 0; step <= layer.steps;) {
    // Two buffers, since a fast warp may start on the next tile while others read this one's.
    auto* sums = reinterpret_cast<Sum*>(shared + plan.sums_at + sums_offset);
    sums_offset ^= plan.sums_bytes;
    product.multiply(exchange.receive(step, tile), sums);
    __syncthreads();

    const auto total = [&](int column) {
      return product.total(sums, min(column, plan.columns - 1), unit);
    };
    if (step < layer.steps) {
      for_each_cell([&](Cell& cell, int column, int) {
        exchange.send(step + 1, tile, column, first_unit + unit,
                      rounded<Math>(cell.update(total(column))));
      });
      exchange.flush(step + 1, tile);
      for_each_cell([&](Cell& cell, int, int) { cell.store(); });
    } else {
      for_each_cell([&](Cell& cell, int column, int) { cell.finish(total(column)); });
    }

    const int last_tile = tile;
    if (++tile == plan.tiles) tile = 0, ++step;
    for_each_cell([&](Cell& cell, int, int round) {
      if (plan.tiles > 1) {
        parked(last_tile, round) = cell.state;
        cell.state = parked(tile, round);
        cell.sequence += (tile - last_tile) * plan.columns;
      }
      if (step < layer.steps) cell.fetch(step);
    });
  }
}

/// `shape` may ask for clusters, or for a cooperative launch.
template <class Exchange>
void launch_teams(const Context& context, const Recurrence& layer, const Plan& plan, int teams,
                  const Launch& launch, gpu::LaunchShape shape = {}) {
  shape.grid = teams * plan.blocks;
  shape.block = kThreads;
  shape.shared_bytes = plan.shared_bytes;
  shape.stream = context.stream;
  gpu::dispatch_math(layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (!std::is_same_v<Math, gpu::Float64Math>) {
      gpu::launch(plan.pass == Pass::kForward ? recur<Math, Pass::kForward, Exchange>
                                              : recur<Math, Pass::kBackward, Exchange>,
                  shape, layer, plan, launch);
    }
  });
}

}  // namespace hotlayers::recurrent
