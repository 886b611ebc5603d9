#include "ops/lstm/persistent.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::recurrent {
namespace {

/// A team of one block.
class BlockExchange {
 public:
  __device__ BlockExchange(const Plan& plan, const Launch&, std::byte* shared)
      : plan_(plan), vectors_(shared + plan.vectors_at) {
    __syncthreads();
  }

  template <class Message>
  __device__ void send(int, int tile, int column, int unit, const Message& message) const {
    if (column >= plan_.columns) return;
    reinterpret_cast<Message*>(vectors_of(tile) + column * plan_.vector_stride)[unit] = message;
  }

  __device__ void flush(int, int) const { __syncthreads(); }
  __device__ const std::byte* receive(int, int tile) const { return vectors_of(tile); }

 private:
  __device__ std::byte* vectors_of(int tile) const {
    return vectors_ + tile * plan_.columns * plan_.vector_stride;
  }

  const Plan& plan_;
  std::byte* vectors_;
};

}  // namespace

void recur_in_blocks(const Context& context, const Recurrence& layer, const Plan& plan) {
  launch_teams<BlockExchange>(context, layer, plan, plan.teams, {});
}

}  // namespace hotlayers::recurrent
