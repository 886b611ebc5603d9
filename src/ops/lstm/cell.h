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

  struct Gradients {
    Gates<Real> sums;
    Real previous;
  };

  HOTLAYERS_HOST_DEVICE Gradients backward(Real hidden_grad, Real state_grad) const {
    const auto [input, forget, candidate, output] = gates_;
    // The gradients come last in each product, as they are the last to arrive.
    const Real total = output * (1 - squashed_ * squashed_) * hidden_grad + state_grad;
    return {{input * (1 - input) * candidate * total, forget * (1 - forget) * previous_ * total,
             (1 - candidate * candidate) * input * total,
             output * (1 - output) * squashed_ * hidden_grad},
            forget * total};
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
