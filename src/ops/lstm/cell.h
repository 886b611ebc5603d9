#pragma once

#include "core/common.h"
#include "ops/lstm/problem.h"

// One cell's arithmetic, which every path shares.
//
// `Numerics` gives the stored type `Element`, the type `Real` that it is computed in, and `tanh`.

namespace hotlayers::recurrent {

template <class T>
struct alignas(sizeof(T) < 4 ? 8 : 16) Gates {
  T input, forget, candidate, output;

  template <class To>
  HOTLAYERS_HOST_DEVICE Gates<To> as() const {
    return {static_cast<To>(input), static_cast<To>(forget), static_cast<To>(candidate),
            static_cast<To>(output)};
  }

  HOTLAYERS_HOST_DEVICE Gates operator+(const Gates& other) const {
    return {input + other.input, forget + other.forget, candidate + other.candidate,
            output + other.output};
  }
};

/// All that a cell's backward step can know before its gradients arrive.
template <class Real>
struct Slopes {
  /// Of the hidden state by the cell state, and of that by the one before.
  Real state, previous;
  /// By each gate's sum: of the hidden state for the output gate, and else of the cell state.
  Real input, forget, candidate, output;

  struct Gradients {
    Gates<Real> sums;
    Real previous;
  };

  HOTLAYERS_HOST_DEVICE Gradients backward(Real hidden_grad, Real state_grad) const {
    const Real total = state * hidden_grad + state_grad;
    return {{input * total, forget * total, candidate * total, output * hidden_grad},
            previous * total};
  }
};

template <class Numerics>
class Cell {
  using Real = typename Numerics::Real;

 public:
  HOTLAYERS_HOST_DEVICE Cell(const Gates<Real>& sums, Real previous)
      : gates_{sigmoid(sums.input), sigmoid(sums.forget), Numerics::tanh(sums.candidate),
               sigmoid(sums.output)},
        previous_(previous),
        state_(gates_.forget * previous + gates_.input * gates_.candidate),
        squashed_(Numerics::tanh(state_)) {}

  HOTLAYERS_HOST_DEVICE Real state() const { return state_; }
  HOTLAYERS_HOST_DEVICE Real hidden() const { return gates_.output * squashed_; }

  HOTLAYERS_HOST_DEVICE Slopes<Real> slopes() const {
    const auto [input, forget, candidate, output] = gates_;
    return {.state = output * (1 - squashed_ * squashed_),
            .previous = forget,
            .input = input * (1 - input) * candidate,
            .forget = forget * (1 - forget) * previous_,
            .candidate = (1 - candidate * candidate) * input,
            .output = output * (1 - output) * squashed_};
  }

 private:
  /// By tanh, which is one instruction on a GPU.
  HOTLAYERS_HOST_DEVICE static Real sigmoid(Real x) {
    constexpr Real kHalf = 0.5;
    return kHalf * Numerics::tanh(kHalf * x) + kHalf;
  }

  Gates<Real> gates_;
  Real previous_, state_, squashed_;
};

}  // namespace hotlayers::recurrent
