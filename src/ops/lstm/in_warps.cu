// The forward loop of a layer whose weights fit in one block's registers.
//
// A warp holds all the weights of 16 units, so their sums need no exchange: each lane finishes the
// cells that the tensor cores leave in its own registers. A product has eight columns and a team
// has fewer sequences, so the columns repeat them, and every lane has cells. A step is then one
// product, one cell and one barrier long. Global memory is read and written between chunks of
// steps.

#include "ops/lstm/chunks.cuh"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/product.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {
namespace {

/// A warp's product. Rows g and g + 8 of a tile are its units 2g and 2g + 1.
template <class Math, CellKind kKind, int kSlices>
class WarpProduct {
 public:
  /// The padding puts neighbouring sequences in different banks.
  static constexpr int kVectorBytes = round_up(32 * kSlices, 128) + 64;

  __device__ WarpProduct(const Recurrence& layer, int direction, int first_unit) {
    const int units = layer.padded_units();
    const int row_bytes = units * sizeof(typename Math::Element);
    const auto load = [&](int unit, int gate, int at) -> uint4 {
      if (unit >= units || at >= row_bytes) return {};
      const int row = (direction * units + unit) * kGates + gate;
      const auto* from = static_cast<const std::byte*>(layer.weights) + row * row_bytes + at;
      return gpu::map_words(__ldg(reinterpret_cast<const uint4*>(from)), as_operand<Math>);
    };
    const int unit = first_unit + gpu::lane_index() / 4 * 2;
#pragma unroll
    for (int i = 0; i < kGates * kSlices / 2; ++i) {
      const int gate = i % kGates, slice = i / kGates * 2;
      const int at = slice * 32 + gpu::lane_index() % 4 * 16;
      const uint4 low = load(unit, gate, at), high = load(unit + 1, gate, at);
      weights_[slice][gate] = pinned(uint4{low.x, high.x, low.y, high.y});
      weights_[slice + 1][gate] = pinned(uint4{low.z, high.z, low.w, high.w});
    }
  }

  /// Gives the sums of this lane's two units. `packet` is the first of its share of a vector.
  __device__ gpu::Vector<Gates<float>, 2> multiply(const uint4* packet) const {
    float c[kGates][4] = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint4 b = packet[slice / 2 * 4];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        if (gate == recurrent_gap(kKind)) continue;
        multiply_add<Math>(c[gate], weights_[slice][gate],
                           slice % 2 == 0 ? uint2{b.x, b.y} : uint2{b.z, b.w});
      }
    }
    return {{{c[0][0], c[1][0], c[2][0], c[3][0]}, {c[0][2], c[1][2], c[2][2], c[3][2]}}};
  }

 private:
  uint4 weights_[kSlices][kGates];
};

/// A lane has `kWidth` neighbouring units of one sequence.
template <class Math, CellKind kKind, int kSlices, int kWidth>
class WarpLoop {
  using T = typename Math::Element;
  using Cell = CellOf<kKind, PersistentNumerics<Math>>;
  using Product = WarpProduct<Math, kKind, kSlices>;
  using Floats = gpu::Vector<float, kWidth>;
  using Sums = gpu::Vector<Gates<T>, kWidth>;
  static constexpr int kColumns = 2 * kWidth;
  using Rows = Chunks<T, 32 * kSlices / sizeof(T), kColumns>;

 public:
  struct Shared {
    typename Rows::Storage rows;
    /// Steps take the two in turn.
    alignas(16) std::byte vectors[2][kColumns][Product::kVectorBytes];
  };

  __device__ WarpLoop(const Recurrence& layer, Shared& shared)
      : layer_(layer),
        shared_(shared),
        direction_(blockIdx.x % layer.directions),
        first_place_(blockIdx.x / layer.directions * kColumns),
        column_(gpu::lane_index() % 4 * kColumns / 4),
        unit_(gpu::warp_index() * kWarpUnits + gpu::lane_index() / 4 * 2 +
              (takes_second() ? 1 : 0)),
        real_units_(pinned(layer.units - unit_)) {}

  __device__ void run() {
    Rows rows(layer_, direction_, first_place_, shared_.rows);
    const Product product(layer_, direction_, gpu::warp_index() * kWarpUnits);
    load_state();

    // What no warp sends meets zero weights, so it only has to be finite.
    for (int i = threadIdx.x; i < sizeof(shared_.vectors) / 16; i += blockDim.x) {
      reinterpret_cast<uint4*>(shared_.vectors)[i] = {};
    }
    __syncthreads();
    send(0, hidden_);

    // Each warp has a lane with cells for each sequence.
    const int steps = __reduce_max_sync(gpu::kFullWarp, length_);
#pragma unroll 1
    for (int chunk = 0; chunk * kChunkSteps < steps; ++chunk) {
      gpu::wait_for_copies<1>();
      __syncthreads();
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        if (step % 2 == 0 && chunk * kChunkSteps + step >= steps) break;
        take_step(product, chunk, step);
        __syncthreads();
      }
      rows.finish(chunk);
    }
    gpu::wait_for_copies<0>();

    if (length_ > 0) {
      hidden_.store(in_states(layer_.hidden_states));
      state_.store(in_states(layer_.cell_states));
    }
    if (!layer_.is_packed) rows.clear_padding(layer_.steps);
  }

 private:
  /// With one unit to a lane, two lanes share a column and the two units that it has for them.
  __device__ static bool takes_second() { return kWidth == 1 && gpu::lane_index() % 2 == 1; }

  __device__ int sequence() const { return layer_.sequence_at(first_place_ + column_); }
  __device__ float* in_states(void* buffer) const {
    return static_cast<float*>(buffer) +
           layer_.in_states(sequence(), direction_, layer_.padded_units(), unit_);
  }

  __device__ void load_state() {
    const int units = layer_.padded_units();
    if (sequence() >= layer_.batch || unit_ >= units) return;
    length_ = layer_.length_of(sequence());
    hidden_ = Floats::load(in_states(layer_.hidden_states));
    state_ = Floats::load(in_states(layer_.cell_states));
    const auto* both = static_cast<const Gates<float>*>(layer_.biases) + direction_ * units + unit_;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) biases_[i] = both[i] + both[layer_.directions * units + i];
  }

  __device__ void send(int step, Floats hidden) const {
    if constexpr (std::is_same_v<Math, gpu::Tf32Math>) {
#pragma unroll
      for (float& each : hidden.values) each = __uint_as_float(Math::round(__float_as_uint(each)));
    }
    gpu::convert<T>(hidden).store(shared_.vectors[step % 2][column_] + unit_ * sizeof(T));
  }

  __device__ void take_step(const Product& product, int chunk, int step) {
    const int lane = gpu::lane_index();
    Gates<T>* const gates = shared_.rows.gates[chunk % 2][step][column_].units + unit_;
    auto& results = shared_.rows.results[step][column_];
    const auto recurrent = product.multiply(
        reinterpret_cast<const uint4*>(shared_.vectors[step % 2][lane * kColumns / 32]) + lane % 4);
    Sums sums = Sums::load(gates);
    gpu::convert<T>(state_).store(results.previous + unit_);

    const bool is_active = chunk * kChunkSteps + step < length_;
    Floats next;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Gates<float> total = Cell::of_input(sums[i].template as<float>()) + biases_[i] +
                                 Cell::of_hidden(takes_second() ? recurrent[1] : recurrent[i]);
      const Cell cell(total, state_[i]);
      // A zero weight times an infinite input leaves NaN in the units of padding.
      next[i] = i < real_units_ ? cell.hidden() : 0;
      hidden_[i] = is_active ? next[i] : hidden_[i];
      state_[i] = is_active ? cell.state() : state_[i];
      sums[i] = total.template as<T>();
    }
    sums.store(gates);
    send(step + 1, next);
    gpu::convert<T>(next).store(results.hidden + unit_);
  }

  const Recurrence& layer_;
  Shared& shared_;
  int direction_, first_place_, column_, unit_;
  /// From this lane's first on.
  int real_units_;
  int length_ = 0;
  Floats hidden_{}, state_{};
  gpu::Vector<Gates<float>, kWidth> biases_{};
};

template <class Loop>
__global__ void __launch_bounds__(kProductThreads, 1)
    recur_in_registers(const __grid_constant__ Wave wave) {
  extern __shared__ __align__(16) std::byte memory[];
  Loop(wave.layers[blockIdx.y], *reinterpret_cast<typename Loop::Shared*>(memory)).run();
}

/// One kernel for each power of two of slices.
template <class Math, CellKind kKind, int kWidth, int kSlices = 2>
void launch_warps(const Context& context, const Wave& wave, const Plan& plan) {
  const int units = wave.layers[0].units;
  if constexpr (kSlices < kMaxWarpSlices) {
    if (units * sizeof(typename Math::Element) > 32 * kSlices) {
      return launch_warps<Math, kKind, kWidth, 2 * kSlices>(context, wave, plan);
    }
  }
  using Loop = WarpLoop<Math, kKind, kSlices, kWidth>;
  gpu::launch(recur_in_registers<Loop>,
              {dim3(plan.teams, wave.size), ceil_div(units, kWarpUnits) * gpu::kWarpSize,
               sizeof(typename Loop::Shared), context.stream},
              wave);
}

template <class Math, CellKind kKind>
void launch_cell(const Context& context, const Wave& wave, const Plan& plan) {
  plan.columns == 2 ? launch_warps<Math, kKind, 1>(context, wave, plan)
                    : launch_warps<Math, kKind, 2>(context, wave, plan);
}

}  // namespace

void recur_in_warps(const Context& context, const Wave& wave, const Plan& plan) {
  gpu::dispatch_math(wave.layers[0].dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (sizeof(typename Math::Element) == 2 || std::is_same_v<Math, gpu::Tf32Math>) {
      wave.layers[0].is_gru ? launch_cell<Math, CellKind::kGru>(context, wave, plan)
                            : launch_cell<Math, CellKind::kLstm>(context, wave, plan);
    }
  });
}

}  // namespace hotlayers::lstm_detail
