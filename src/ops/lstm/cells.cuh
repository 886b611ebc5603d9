#pragma once

#include <type_traits>

#include "gpu/async_copy.cuh"
#include "gpu/mma.cuh"
#include "ops/lstm/cell.h"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/team.cuh"

// One thread's cells in a persistent kernel, for each pass: `kWidth` neighbouring units of one
// sequence. Only `update` lies between one product and the next. `fetch` comes a turn earlier,
// `prepare` while the product runs, and `store` after the message has left. `clear` writes a row of
// padding that no turn visits.

namespace hotlayers::lstm_detail {

/// A step of a sequence.
struct Place {
  int step, sequence;
  /// Negative where there are no cells: past the batch or the units.
  int length;
  /// Negative there too, and past the length in a packed batch.
  int position;
  /// That of a later turn, whose rows are prefetched.
  int prefetched;

  __device__ bool exists() const { return length >= 0; }
  __device__ bool has_row() const { return position >= 0; }
  __device__ bool is_active() const { return step < length; }
  __device__ bool is_last() const { return step == length - 1; }
};

/// A lone warp runs a turn's instructions one after another, and in a narrow layer those set the
/// pace. So what every turn needs of the layer is kept in registers.
template <class T, int kWidth>
class CellsBase {
 public:
  /// The cell state, or its gradient.
  using State = gpu::Vector<float, kWidth>;

  __device__ CellsBase(const Recurrence& layer, Pass pass, int direction, int unit)
      : layer_(layer),
        gates_(layer, layer.gates, direction, unit),
        cells_(layer, layer.cells, direction, unit),
        unit_stride_(pinned(layer.sequences.unit_stride)),
        direction_(direction),
        unit_(unit),
        reversed_(pinned<int>(layer.is_reversed(direction))),
        lead_(pinned(reversed_ == (pass == Pass::kBackward) ? kPrefetchSteps : -kPrefetchSteps)),
        units_(pinned(layer.units - unit)),
        outputs_(pinned(layer.sequences.units - unit)),
        rows_per_position_(pinned(layer.rows_per_position())),
        first_rows_(pinned(layer.lengths.first_rows)),
        output_(pinned(&layer.sequences.at<T>(origin_of(layer), 0, direction, unit))),
        position_stride_(pinned(layer.sequences.position_stride)),
        batch_stride_(pinned(layer.sequences.batch_stride)) {}

  /// Both of a packed batch's look-ups are here, before any of `fetch`'s loads. A wait for one that
  /// came after them would wait for them too, as loads share a few counters.
  __device__ Place place_of(int step, int sequence, int length) const {
    const int time = reversed_ && step < length ? length - 1 - step : step;
    Place place{step, sequence, length, length < 0 ? -1 : time,
                max(min(time + lead_, length - 1), 0)};
    if (first_rows_ != nullptr) {
      place.position = place.is_active() ? __ldg(first_rows_ + time) : -1;
      place.prefetched = __ldg(first_rows_ + place.prefetched);
    }
    return place;
  }

 protected:
  __device__ static Place ahead(Place place) {
    place.position = place.prefetched;
    return place;
  }

  /// A zero weight times an infinite input leaves NaN in the units of padding.
  __device__ bool counts(const Place& place, int i) const {
    return place.is_active() && i < units_;
  }
  __device__ bool has_output(int i) const { return i < outputs_; }

  __device__ uint32_t row_of(const Place& place) const {
    return place.position * rows_per_position_ + place.sequence;
  }

  __device__ T* output(const Place& place) const {
    return in_global(output_ + (static_cast<uint32_t>(place.position) * position_stride_ +
                                static_cast<uint32_t>(place.sequence) * batch_stride_));
  }

  __device__ State& in_states(void* buffer, const Place& place) const {
    const int64_t at = layer_.in_states(place.sequence, direction_, layer_.padded_units(), unit_);
    return *reinterpret_cast<State*>(static_cast<float*>(buffer) + at);
  }

  const Recurrence& layer_;
  InRows<Gates<T>> gates_;
  InRows<T> cells_;
  int64_t unit_stride_;

 private:
  /// A step is shorter than a read from device memory, so inputs are prefetched into L2 this far
  /// ahead.
  static constexpr int kPrefetchSteps = 6;

  int direction_, unit_, reversed_, lead_;
  /// From this thread's first on.
  int units_, outputs_;
  int rows_per_position_;
  const int32_t* first_rows_;
  T* output_;
  int64_t position_stride_, batch_stride_;
};

template <class Math, CellKind kKind, int kWidth>
class ForwardCells : public CellsBase<typename Math::Element, kWidth> {
  using T = typename Math::Element;
  using Cell = CellOf<kKind, PersistentNumerics<Math>>;
  using Base = CellsBase<T, kWidth>;
  using Base::cells_, Base::gates_, Base::layer_, Base::row_of;
  template <class Element>
  using Each = gpu::Vector<Element, kWidth>;

 public:
  using Message = Each<T>;
  using typename Base::State;

  __device__ ForwardCells(const Recurrence& layer, int direction, int unit)
      : Base(layer, Pass::kForward, direction, unit) {
    if (unit >= layer.padded_units()) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) biases_[i] = layer.bias_of<float>(direction, unit + i);
  }

  __device__ Message start(const Place& place, State& state) const {
    if (!place.exists()) return {};
    state = this->in_states(layer_.cell_states, place);
    return narrow(this->in_states(layer_.hidden_states, place));
  }

  __device__ void fetch(const Place& place) {
    if (!place.is_active()) return;
    gpu::prefetch_l2(gates_[row_of(Base::ahead(place))]);
    inputs_.load(gates_[row_of(place)]);
  }

  __device__ void prepare(const Place&, const State& state) {
    const Each<Gates<T>> inputs = inputs_.get();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      sums_[i] = Cell::of_input(inputs[i].template as<float>()) + biases_[i];
    }
    sums_ = pinned(sums_);
    previous_ = state;
  }

  __device__ Message update(const Place& place, const Each<Gates<float>>& recurrent) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      sums_[i] = sums_[i] + Cell::of_hidden(recurrent[i]);
      const Cell cell(sums_[i], previous_[i]);
      state_[i] = cell.state();
      hidden_[i] = this->counts(place, i) ? cell.hidden() : 0;
    }
    return narrow(hidden_);
  }

  __device__ void store(const Place& place, State& state) const {
    if (!place.has_row()) return;
    state = state_;
    T* output = this->output(place);
#pragma unroll
    for (int i = 0; i < kWidth; ++i, output += this->unit_stride_) {
      if (this->has_output(i)) *output = static_cast<T>(hidden_[i]);
    }
    if (place.is_last()) {
      this->in_states(layer_.hidden_states, place) = hidden_;
      this->in_states(layer_.cell_states, place) = state_;
    }
    if (!cells_.exists()) return;
    Each<Gates<T>> sums;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = sums_[i].template as<T>();
    sums.store(gates_[row_of(place)]);
    narrow(previous_).store(cells_[row_of(place)]);
  }

  /// The reserve is cleared too, so that all its bits are the same on every run.
  __device__ void clear(const Place& place) const {
    const Each<T> zeros = narrow({});
    T* output = this->output(place);
#pragma unroll
    for (int i = 0; i < kWidth; ++i, output += this->unit_stride_) {
      if (this->has_output(i)) *output = zeros[i];
    }
    if (!cells_.exists()) return;
    zeros.store(cells_[row_of(place)]);
    Each<Gates<T>>{}.store(gates_[row_of(place)]);
  }

 private:
  __device__ static Each<T> narrow(const Each<float> wide) {
    Each<T> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result[i] = static_cast<T>(wide[i]);
    return result;
  }

  gpu::Fetched<Each<Gates<T>>> inputs_;
  Each<Gates<float>> biases_{}, sums_;
  Each<float> previous_, state_, hidden_;
};

template <class Math, CellKind kKind, int kWidth>
class BackwardCells : public CellsBase<typename Math::Element, kWidth> {
  using T = typename Math::Element;
  using Cell = CellOf<kKind, PersistentNumerics<Math>>;
  using Base = CellsBase<T, kWidth>;
  using Base::cells_, Base::gates_, Base::layer_, Base::row_of;
  template <class Element>
  using Each = gpu::Vector<Element, kWidth>;

 public:
  using Message = Each<Gates<T>>;
  using typename Base::State;

  __device__ BackwardCells(const Recurrence& layer, int direction, int unit)
      : Base(layer, Pass::kBackward, direction, unit),
        kept_grads_(layer, layer.gate_grads, direction, unit) {}

  __device__ Message start(const Place&, State&) const { return {}; }

  __device__ void fetch(const Place& place) {
    if (!place.is_active()) return;
    const Place later = Base::ahead(place);
    gpu::prefetch_l2(gates_[row_of(later)]);
    gpu::prefetch_l2(cells_[row_of(later)]);
    if (this->has_output(0)) gpu::prefetch_l2(this->output(later));
    sums_.load(gates_[row_of(place)]);
    previous_.load(cells_[row_of(place)]);
    const T* output_grad = this->output(place);
#pragma unroll
    for (int i = 0; i < kWidth; ++i, output_grad += this->unit_stride_) {
      if (this->has_output(i)) output_grads_[i].load(output_grad);
    }
  }

  __device__ void prepare(const Place& place, State& state) {
    const Each<Gates<T>> sums = sums_.get();
    const Each<T> previous = previous_.get();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Cell cell(sums[i].template as<float>(), static_cast<float>(previous[i]));
      slopes_[i] = pinned(cell.slopes());
      hidden_grads_[i] = static_cast<float>(output_grads_[i].get());
    }
    // The final state's gradient joins at the sequence's last step.
    if (place.exists() && place.is_last()) {
      state = Cell::kStateIsHidden ? State{} : this->in_states(layer_.cell_states, place);
      const State final_grads = this->in_states(layer_.hidden_states, place);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) hidden_grads_[i] += final_grads[i];
    }
    hidden_grads_ = pinned(hidden_grads_);
    state_grads_ = state;
  }

  __device__ Message update(const Place& place, const Each<float>& recurrent) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const auto gradients = slopes_[i].backward(hidden_grads_[i] + recurrent[i], state_grads_[i]);
      state_grads_[i] = gradients.previous;
      gate_grads_[i] = (this->counts(place, i) ? gradients.sums : Gates<float>{}).template as<T>();
    }
    return gate_grads_;
  }

  __device__ void store(const Place& place, State& state) const {
    if (!place.has_row()) return;
    state = state_grads_;
    gate_grads_.store(kept_grads_[row_of(place)]);
  }

  __device__ void clear(const Place& place) const { Message{}.store(kept_grads_[row_of(place)]); }

  /// An empty sequence passes the final state's gradient on as it is.
  __device__ void finish(const Place& place, const State& state, State recurrent) const {
    if (place.length <= 0) return;
    if constexpr (Cell::kStateIsHidden) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) recurrent[i] += state[i];
    } else {
      this->in_states(layer_.cell_states, place) = state;
    }
    this->in_states(layer_.hidden_states, place) = recurrent;
  }

 private:
  InRows<Gates<T>> kept_grads_;
  gpu::Fetched<Each<Gates<T>>> sums_;
  gpu::Fetched<Each<T>> previous_;
  gpu::Fetched<T> output_grads_[kWidth];
  typename Cell::Slopes slopes_[kWidth];
  Each<float> hidden_grads_, state_grads_;
  Each<Gates<T>> gate_grads_;
};

}  // namespace hotlayers::lstm_detail
