#pragma once

#include <hotlayers/context.h>

#include "gpu/bit_cast.cuh"
#include "gpu/registers.cuh"
#include "ops/lstm/cells.cuh"
#include "ops/lstm/product.cuh"

// The persistent kernel. Product warps hold the weights and turn a tile's vectors into sums. Cell
// warps turn those into messages, and do all the reading and writing of sequences in between. An
// `Exchange` makes the next vectors of the whole team out of the messages:
//
//   route(turn, column, at)    where a thread's first piece goes: byte `at` of a vector
//   send(route, skip, piece)   by all the lanes of a cell warp, `skip` bytes further on
//   flush(turn)                by the cell warps, after that turn's sends
//   receive(turn)              by the product warps: waits until the vectors are in shared memory,
//   buffer_of(turn)            in this buffer

namespace hotlayers::lstm_detail {

/// Gives every lane the packet of 16 bytes that its piece is a part of.
template <class Piece>
__device__ uint4 gather_packet(const Piece& piece) {
  constexpr int kWords = (sizeof(Piece) + 3) / 4;
  gpu::Vector<uint32_t, kWords> mine;
  if constexpr (sizeof(Piece) == 2) {
    const uint32_t half = cuda::std::bit_cast<uint16_t>(piece);
    mine[0] = half | __shfl_down_sync(gpu::kFullWarp, half, 1) << 16;
  } else {
    mine = cuda::std::bit_cast<decltype(mine)>(piece);
  }
  const auto word = [&](int i) {
    if constexpr (kWords == 4) return mine[i];
    return __shfl_sync(gpu::kFullWarp, mine[i % kWords], i * 4 / sizeof(Piece), 16 / sizeof(Piece));
  };
  return {word(0), word(1), word(2), word(3)};
}

/// Cuts a message into pieces of at most a packet, ready to be operands.
template <class Math, class Message>
__device__ auto pieces_of(const Message& message) {
  if constexpr (sizeof(Message) == 2) {
    return gpu::Vector<Message, 1>{message};
  } else {
    constexpr int kWords = sizeof(Message) / 4, kPieceWords = std::min(kWords, 4);
    auto words = cuda::std::bit_cast<gpu::Vector<uint32_t, kWords>>(message);
#pragma unroll
    for (uint32_t& word : words.values) word = as_operand<Math>(word);
    using Piece = gpu::Vector<uint32_t, kPieceWords>;
    return cuda::std::bit_cast<gpu::Vector<Piece, kWords / kPieceWords>>(words);
  }
}

/// A step takes one product, and the backward pass needs one more for the initial state's gradient.
template <Pass kPass>
__device__ int count_products(const Share& share) {
  return share.steps + (kPass == Pass::kBackward);
}

/// One loop for each number of slices, so that a product has no branch in it.
template <Pass kPass, int kSlices, class Product, class Exchange>
__device__ void run_product_warp(const Share& share, const Plan& plan, Product& product,
                                 const Exchange& exchange) {
  if constexpr (kSlices <= Product::kRegisterSlices) {
    if (plan.slices > kSlices) {
      return run_product_warp<kPass, kSlices + 1>(share, plan, product, exchange);
    }
  }
#pragma unroll 1
  for (Turn turn; turn.step < count_products<kPass>(share); turn = turn.next(plan)) {
    product.template multiply<kSlices>(exchange, turn);
  }
}

/// Its length is -1 for a thread without cells: past the batch or the units.
struct alignas(8) Sequence {
  int index, length;
};

template <class Math, CellKind kKind, Pass kPass, int kWidth, class Exchange>
__device__ void run_cell_warp(const Recurrence& layer, const Plan& plan, const Share& share,
                              const Exchange& exchange, std::byte* shared) {
  using Cells = std::conditional_t<kPass == Pass::kForward, ForwardCells<Math, kKind, kWidth>,
                                   BackwardCells<Math, kKind, kWidth>>;
  using Message = typename Cells::Message;
  const int thread = threadIdx.x - kProductThreads;
  const int lanes = plan.units / kWidth;
  const int column = thread / lanes, lane = thread % lanes;
  Cells cells(layer, share.direction, share.first_unit + lane * kWidth);
  const Totals<kPass, kWidth> totals(plan, shared, column, lane);

  // Between its turns, what a thread knows of a sequence waits in shared memory.
  auto* states = reinterpret_cast<typename Cells::State*>(shared + plan.states_at) + thread;
  const auto state_of = [&](int tile) -> auto& { return states[tile * kMaxCellThreads]; };
  // The lanes of a warp that have the same sequence share an entry.
  const int sharers = min(lanes, gpu::kWarpSize);
  auto* sequences = reinterpret_cast<Sequence*>(shared + plan.sequences_at) + thread / sharers;
  const int first_place = column < plan.columns ? share.first_place + column : layer.batch;
  for (int tile = 0; tile < plan.tiles && thread % sharers == 0; ++tile) {
    const int index = layer.sequence_at(first_place + tile * plan.columns);
    sequences[tile * kSequenceEntries] = {index, index < layer.batch ? layer.length_of(index) : -1};
  }
  __syncwarp();
  const int no_units = pinned(share.first_unit + lane * kWidth < layer.padded_units() ? 0 : -1);
  const auto sequence_of = [&](int tile) {
    Sequence sequence = sequences[tile * kSequenceEntries];
    sequence.length |= no_units;
    return sequence;
  };
  const auto place_of = [&](Turn turn) {
    const int done = min(turn.step, share.steps - 1);
    const Sequence sequence = sequence_of(turn.tile);
    return cells.place_of(kPass == Pass::kForward ? done : share.steps - 1 - done, sequence.index,
                          sequence.length);
  };

  constexpr int kPieceBytes = std::min<int>(sizeof(Message), 16);
  const int piece_at = share.first_unit / kWidth * sizeof(Message) + lane * kPieceBytes;
  const auto send = [&](Turn turn, const auto& route, const Message& message) {
    const auto pieces = pieces_of<Math>(message);
#pragma unroll
    for (int i = 0; i < sizeof(Message) / kPieceBytes; ++i) {
      exchange.send(route, i * lanes * kPieceBytes, pieces[i]);
    }
    exchange.flush(turn);
  };

  Place place = place_of({});
  cells.fetch(place);
#pragma unroll 1
  for (Turn turn; turn.step == 0; turn = turn.next(plan)) {
    send(turn, exchange.route(turn, column, piece_at),
         cells.start(place_of(turn), state_of(turn.tile)));
  }
#pragma unroll 1
  for (Turn turn; turn.step < share.steps; turn = turn.next(plan)) {
    const Turn answer{turn.step + 1, turn.tile};
    const auto route = pinned(exchange.route(answer, column, piece_at));
    const Place next = place_of(turn.next(plan));
    cells.prepare(place, state_of(turn.tile));
    cells.fetch(next);
    const Message message = cells.update(place, totals.await(turn));
    if (answer.step < count_products<kPass>(share)) send(answer, route, message);
    cells.store(place, state_of(turn.tile));
    place = next;
  }
  if constexpr (kPass == Pass::kBackward) {
#pragma unroll 1
    for (int tile = 0; tile < plan.tiles; ++tile) {
      cells.finish(place_of({0, tile}), state_of(tile), totals.await({share.steps, tile}));
    }
  }

  // A padded batch has rows past the team's last step too, and they must hold zeros.
  if (layer.is_packed || (kPass == Pass::kBackward && plan.gathers)) return;
#pragma unroll 1
  for (int tile = 0; tile < plan.tiles; ++tile) {
    const Sequence sequence = sequence_of(tile);
    if (sequence.length < 0) return;
#pragma unroll 1
    for (int step = share.steps; step < layer.steps; ++step) {
      cells.clear({.sequence = sequence.index, .position = step});
    }
  }
}

inline constexpr int kMaxThreads = kProductThreads + kMaxCellThreads;

/// Only whole warpgroups can trade registers. So with `kTrades` a block starts with the most cell
/// warps, and those that the plan lacks end after the trade.
template <class Math, CellKind kKind, Pass kPass, class Exchange, bool kTrades>
__global__ void __launch_bounds__(kMaxThreads, 1)
    recur(const __grid_constant__ Wave wave, const __grid_constant__ Plan plan, Launch launch) {
  const Recurrence& layer = wave.layers[blockIdx.y];
  extern __shared__ __align__(16) std::byte memory[];
  std::byte* shared = gpu::held_in_register(memory);

  // The padding of the vectors meets zero weights, so it only has to be finite.
  for (int at = plan.vectors_at + threadIdx.x * 16; at < plan.sums_at; at += blockDim.x * 16) {
    *reinterpret_cast<uint4*>(shared + at) = {};
  }
  const Exchange exchange(plan, launch, shared);
  const Share share = Share::of(layer, plan, launch);

  if (gpu::warp_index() < kProductWarps) {
    if constexpr (kTrades) gpu::set_registers<200, kMaxThreads>();
    using Mine = Product<Math, kKind, kPass, kTrades>;
    Mine product(layer, plan, share, shared);
    return run_product_warp<kPass, Mine::kLeastSlices>(share, plan, product, exchange);
  }
  if constexpr (kTrades) {
    gpu::set_registers<104, kMaxThreads>();
    if (threadIdx.x >= plan.threads) return;
  }
  if (plan.width == 1) {
    run_cell_warp<Math, kKind, kPass, 1>(layer, plan, share, exchange, shared);
  } else if (plan.width == 2) {
    run_cell_warp<Math, kKind, kPass, 2>(layer, plan, share, exchange, shared);
  } else {
    run_cell_warp<Math, kKind, kPass, kMaxWidth>(layer, plan, share, exchange, shared);
  }
}

template <class Math, CellKind kKind, class Exchange, bool kTrades>
auto kernel_of(Pass pass) {
  return pass == Pass::kForward ? recur<Math, kKind, Pass::kForward, Exchange, kTrades>
                                : recur<Math, kKind, Pass::kBackward, Exchange, kTrades>;
}

/// `shape` may ask for clusters, or for a cooperative launch.
template <class Exchange, bool kTrades = false>
void launch_teams(const Context& context, const Wave& wave, const Plan& plan, int teams,
                  const Launch& launch, gpu::LaunchShape shape = {}) {
  const Recurrence& layer = wave.layers[0];
  shape.grid = dim3(teams * plan.blocks, wave.size);
  shape.block = kTrades ? kMaxThreads : plan.threads;
  shape.shared_bytes = plan.shared_bytes;
  shape.stream = context.stream;
  gpu::dispatch_math(layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (!std::is_same_v<Math, gpu::Float64Math> &&
                  !(kTrades && std::is_same_v<Math, gpu::Float32Math>)) {
      gpu::launch(layer.is_gru ? kernel_of<Math, CellKind::kGru, Exchange, kTrades>(plan.pass)
                               : kernel_of<Math, CellKind::kLstm, Exchange, kTrades>(plan.pass),
                  shape, wave, plan, launch);
    }
  });
}

}  // namespace hotlayers::lstm_detail
