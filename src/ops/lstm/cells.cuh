#pragma once

#include <type_traits>

#include "gpu/async_copy.cuh"
#include "gpu/mma.cuh"
#include "ops/lstm/cell.h"
#include "ops/lstm/plan.h"

// One thread's cell in a persistent kernel, for each pass. Only `update` lies between one step's
// product and the next one's. `fetch` comes a product earlier, and `store` after the message has
// left.

namespace hotlayers::recurrent {

template <class Math>
struct PersistentNumerics {
  using Element = typename Math::Element;
  using Real = float;

  HOTLAYERS_HOST_DEVICE static float tanh(float x) {
#ifdef __CUDA_ARCH__
    // Its error is below the rounding of 16-bit and TF32 operands.
    if constexpr (!std::is_same_v<Math, gpu::Float32Math>) {
      asm("tanh.approx.f32 %0, %0;" : "+f"(x));
      return x;
    }
#endif
    return tanhf(x);
  }
};

/// A step is shorter than a read from device memory, so inputs are called into L2 this many ahead.
inline constexpr int kPrefetchSteps = 4;

class CellBase {
 public:
  CellState state;
  int sequence;

  __device__ CellBase(const Recurrence& layer, int direction, int unit)
      : layer_(layer), direction_(direction), unit_(unit) {}

  /// `sequence` may be past the batch. A unit of padding counts as an empty sequence.
  __device__ void load_state() {
    state = {0, 0, -1};
    if (sequence >= layer_.batch || unit_ >= layer_.padded_units()) return;
    state = {in(layer_.hidden_states), in(layer_.cell_states),
             unit_ < layer_.units ? layer_.length_of(sequence) : 0};
  }

 protected:
  __device__ bool exists() const { return state.length >= 0; }

  __device__ void store_state() const {
    if (!exists()) return;
    in(layer_.hidden_states) = state.hidden;
    in(layer_.cell_states) = state.cell;
  }

  __device__ void move_to(int step) {
    active_ = step < state.length;
    time_ = layer_.time_of(step, state.length, direction_);
    index_ = layer_.in_rows(time_, sequence, direction_, layer_.padded_units(), unit_);
  }

  /// How the time, and the index into a buffer of rows, move from one step to the next.
  __device__ int time_pace() const { return layer_.is_reversed(direction_) ? -1 : 1; }
  __device__ int64_t index_pace() const {
    return int64_t{time_pace() * layer_.batch} * (layer_.directions * layer_.padded_units());
  }

  const Recurrence& layer_;
  int direction_, unit_;
  bool active_;
  int time_;
  int64_t index_;

 private:
  __device__ float& in(void* states) const {
    return static_cast<float*>(
        states)[layer_.in_states(sequence, direction_, layer_.padded_units(), unit_)];
  }
};

template <class Math>
class ForwardCell : public CellBase {
  using T = typename Math::Element;

 public:
  using Message = T;

  __device__ ForwardCell(const Recurrence& layer, int direction, int unit)
      : CellBase(layer, direction, unit) {
    const int units = layer.padded_units();
    const auto* biases = static_cast<const Gates<float>*>(layer.biases) + direction * units + unit;
    if (unit < units) bias_ = biases[0] + biases[layer.directions * units];
  }

  __device__ Message first_message() const { return static_cast<T>(state.hidden); }

  __device__ void fetch(int step) {
    move_to(step);
    if (exists()) inputs_ = gates();
    if (step + kPrefetchSteps < state.length) {
      gpu::prefetch_l2(&gates() + kPrefetchSteps * index_pace());
    }
  }

  __device__ Message update(const Gates<float>& recurrent) {
    sums_ = inputs_.template as<float>() + bias_ + recurrent;
    previous_ = state.cell;
    const Cell<PersistentNumerics<Math>> cell(sums_, previous_);
    if (active_) state.hidden = cell.hidden(), state.cell = cell.state();
    output_ = static_cast<T>(active_ ? cell.hidden() : 0);
    return output_;
  }

  __device__ void store() const {
    if (!exists()) return;
    if (unit_ < layer_.sequences.units) {
      layer_.sequences.at<T>(time_, sequence, direction_, unit_) = output_;
    }
    if (layer_.cells == nullptr) return;
    gates() = sums_.template as<T>();
    static_cast<T*>(layer_.cells)[index_] = static_cast<T>(previous_);
  }

  __device__ void finish(const Gates<float>&) const { store_state(); }

 private:
  __device__ Gates<T>& gates() const { return static_cast<Gates<T>*>(layer_.gates)[index_]; }

  Gates<float> bias_{}, sums_;
  Gates<T> inputs_{};
  float previous_;
  T output_;
};

template <class Math>
class BackwardCell : public CellBase {
  using T = typename Math::Element;

 public:
  using Message = Gates<T>;
  using CellBase::CellBase;

  __device__ Message first_message() const { return {}; }

  __device__ void fetch(int steps_done) {
    const int step = layer_.steps - 1 - steps_done;
    move_to(step);
    if (!active_) return;
    const auto* gates = static_cast<const Gates<T>*>(layer_.gates) + index_;
    const T* cell = static_cast<const T*>(layer_.cells) + index_;
    const T* output_grad = &layer_.sequences.at<T>(time_, sequence, direction_, unit_);
    const bool has_output_grad = layer_.sequences.units > 0;
    gates_ = *gates;
    previous_ = *cell;
    if (has_output_grad) output_grad_ = *output_grad;
    if (step < kPrefetchSteps) return;
    gpu::prefetch_l2(gates - kPrefetchSteps * index_pace());
    gpu::prefetch_l2(cell - kPrefetchSteps * index_pace());
    if (!has_output_grad) return;
    gpu::prefetch_l2(output_grad - kPrefetchSteps * time_pace() * layer_.sequences.time_stride);
  }

  /// The final state's gradient waits in `state` until the sequence's last step uses it up.
  __device__ Message update(float recurrent) {
    const Cell<PersistentNumerics<Math>> cell(gates_.template as<float>(),
                                              static_cast<float>(previous_));
    const auto gradients =
        cell.backward(static_cast<float>(output_grad_) + state.hidden + recurrent, state.cell);
    if (active_) state.hidden = 0, state.cell = gradients.previous;
    gate_grads_ = (active_ ? gradients.sums : Gates<float>{}).template as<T>();
    return gate_grads_;
  }

  __device__ void store() const {
    if (exists()) static_cast<Gates<T>*>(layer_.gate_grads)[index_] = gate_grads_;
  }

  __device__ void finish(float recurrent) {
    state.hidden += recurrent;
    store_state();
  }

 private:
  Gates<T> gates_{}, gate_grads_;
  T previous_{}, output_grad_{};
};

}  // namespace hotlayers::recurrent
