#include "ops/lstm/time_loop.h"
#include "ops/lstm/warp_loop.cuh"

namespace hotlayers::lstm_detail {
namespace {

/// A team of one block. A warp has a tile for each gate, whose rows g and g + 8 are its units 2g
/// and 2g + 1.
template <class Math, CellKind kKind, int kCells, int kSlices>
class BlockTeam {
  using T = typename Math::Element;

 public:
  static constexpr int kUnitsOfWarp = kWarpUnits, kMostUnits = 32 * kSlices / sizeof(T);
  static constexpr int kColumns = 2 * kCells, kLaneUnits = kCells, kLaneColumns = 1;

  struct Shared {
    /// Steps take the two in turn. The padding puts neighbouring sequences in different banks.
    uint4 vectors[2][kColumns][round_up(2 * kSlices, 8) + 4];
  };

  __device__ static int unit() { return first_of_pair() + (takes_second() ? 1 : 0); }
  __device__ static int column() { return gpu::lane_index() % 4 * kColumns / 4; }

  __device__ BlockTeam(const Recurrence& layer, const Plan&, const BlockShare& share,
                       Shared& shared)
      : shared_(shared), own_(reinterpret_cast<T*>(shared.vectors[0][column()]) + unit()) {
#pragma unroll
    for (int i = 0; i < kGates * kSlices / 2; ++i) {
      const int gate = i % kGates, trip = i / kGates;
      weights_[i].load(layer, share.direction, trip, {first_of_pair(), gate},
                       {first_of_pair() + 1, gate});
    }
    clear_vectors(shared.vectors);
    __syncthreads();
  }

  __device__ gpu::Vector<Gates<float>, kCells> multiply(int step) const {
    const int lane = gpu::lane_index();
    const uint4* packets = shared_.vectors[step % 2][lane * kColumns / gpu::kWarpSize] + lane % 4;
    float c[kGates][4] = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint4 b = packets[slice / 2 * 4];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        if (gate == recurrent_gap(kKind)) continue;
        weights_[slice / 2 * kGates + gate].add(c[gate], slice % 2, b);
      }
    }
    const Gates<float> first{c[0][0], c[1][0], c[2][0], c[3][0]};
    const Gates<float> second{c[0][2], c[1][2], c[2][2], c[3][2]};
    if constexpr (kCells == 2) {
      return {first, second};
    } else {
      return {takes_second() ? second : first};
    }
  }

  __device__ void send(int step, const gpu::Vector<gpu::Vector<T, kCells>, 1>& hidden) const {
    gpu::Vector<T, kCells> operands = hidden[0];
    if constexpr (std::is_same_v<Math, gpu::Tf32Math>) {
#pragma unroll
      for (float& each : operands.values)
        each = __uint_as_float(Math::round(__float_as_uint(each)));
    }
    operands.store(own_ + step % 2 * sizeof(shared_.vectors[0]) / sizeof(T));
  }

  __device__ static void flush() { __syncthreads(); }
  __device__ static void drain(int) {}

 private:
  __device__ static int first_of_pair() { return threadIdx.x / 4 * 2; }
  /// With one cell to a lane, two lanes have the sums of the same sequence and share its pair.
  __device__ static bool takes_second() { return kCells == 1 && threadIdx.x % 2 == 1; }

  Shared& shared_;
  T* own_;
  TripWeights<Math> weights_[kSlices / 2 * kGates];
};

template <int kSlices>
struct WithSlices {
  template <class Math, CellKind kKind, int kCells>
  using Team = BlockTeam<Math, kKind, kCells, kSlices>;
};

}  // namespace

void recur_in_warps(const Context& context, const Wave& wave, const Plan& plan) {
  const int slices = plan.units * size_of(wave.layers[0].dtype) / 32;
  if (slices <= 2) return launch_warp_loop<WithSlices<2>::Team>(context, wave, plan);
  if (slices <= 4) return launch_warp_loop<WithSlices<4>::Team>(context, wave, plan);
  launch_warp_loop<WithSlices<kMaxWarpSlices>::Team>(context, wave, plan);
}

}  // namespace hotlayers::lstm_detail
