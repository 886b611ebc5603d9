#include "ops/lstm/persistent.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {
namespace {

/// A team of one block.
class BlockExchange {
 public:
  /// An offset into shared memory, which is negative for a thread without a column.
  using Route = int;

  __device__ BlockExchange(const Plan& plan, const Launch&, std::byte* shared)
      : plan_(plan), shared_(shared) {
    __syncthreads();
  }

  __device__ Route route(Turn turn, int column, int at) const {
    return column < plan_.columns ? vector_at(plan_, buffer_of(turn), column) + at : -1;
  }

  template <class Piece>
  __device__ void send(Route route, int skip, const Piece& piece) const {
    if (route >= 0) *reinterpret_cast<Piece*>(shared_ + route + skip) = piece;
  }

  __device__ void flush(Turn turn) const { receive(turn); }

  /// With several tiles, the roles meet for another tile's sums between a send and its receipt.
  __device__ void receive(Turn turn) const {
    if (plan_.tiles == 1 || turn.count(plan_) == 0) sync_roles(plan_);
  }

  __device__ static int buffer_of(Turn turn) { return turn.tile; }

 private:
  const Plan& plan_;
  std::byte* shared_;
};

}  // namespace

void recur_in_blocks(const Context& context, const Wave& wave, const Plan& plan) {
  launch_teams<BlockExchange>(context, wave, plan, plan.teams, {});
}

}  // namespace hotlayers::lstm_detail
