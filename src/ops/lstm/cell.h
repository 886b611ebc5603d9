#pragma once

#include <type_traits>

#include "core/common.h"
#include "ops/lstm/problem.h"

// One cell's arithmetic, which every path shares. There are two kinds with one interface, and both
// have four sums and a state in full precision, so they share the products and buffers too.
//
// `Numerics` gives the stored type `Element`, the type `Real` that it is computed in, and `tanh`.

namespace hotlayers::lstm_detail {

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

/// The sums that a GRU's recurrent product has.
template <class T>
struct RecurrentGates {
  T reset, update, candidate;

  HOTLAYERS_HOST_DEVICE static RecurrentGates of(const Gates<T>& all) {
    return {all.input, all.forget, all.output};
  }
  HOTLAYERS_HOST_DEVICE Gates<T> with_gap() const { return {reset, update, T{}, candidate}; }
};

/// It is computed from tanh, which is one instruction on a GPU.
template <class Numerics, class Real>
HOTLAYERS_HOST_DEVICE Real sigmoid(Real x) {
  constexpr Real kHalf = 0.5;
  return kHalf * Numerics::tanh(kHalf * x) + kHalf;
}

template <class Real>
struct CellGradients {
  Gates<Real> sums;
  Real previous;
};

template <class Numerics>
class LstmCell {
  using Real = typename Numerics::Real;

 public:
  static constexpr bool kStateIsHidden = false;

  /// All that a backward step can know before its gradients arrive.
  struct Slopes {
    /// The derivative of the hidden state by the cell state, and of that by the previous one.
    Real state, previous;
    /// The derivatives by each gate's sum: of the hidden state for the output gate, and else of the
    /// cell state.
    Real input, forget, candidate, output;

    HOTLAYERS_HOST_DEVICE CellGradients<Real> backward(Real hidden_grad, Real state_grad) const {
      const Real total = state * hidden_grad + state_grad;
      return {{input * total, forget * total, candidate * total, output * hidden_grad},
              previous * total};
    }
  };

  /// What counts of the product with the input, and of that with the hidden state.
  HOTLAYERS_HOST_DEVICE static Gates<Real> of_input(const Gates<Real>& sums) { return sums; }
  HOTLAYERS_HOST_DEVICE static Gates<Real> of_hidden(const Gates<Real>& sums) { return sums; }

  HOTLAYERS_HOST_DEVICE LstmCell(const Gates<Real>& sums, Real previous)
      : gates_{sigmoid<Numerics>(sums.input), sigmoid<Numerics>(sums.forget),
               Numerics::tanh(sums.candidate), sigmoid<Numerics>(sums.output)},
        previous_(previous),
        state_(gates_.forget * previous + gates_.input * gates_.candidate),
        squashed_(Numerics::tanh(state_)) {}

  HOTLAYERS_HOST_DEVICE Real state() const { return state_; }
  HOTLAYERS_HOST_DEVICE Real hidden() const { return gates_.output * squashed_; }

  HOTLAYERS_HOST_DEVICE Slopes slopes() const {
    const auto [input, forget, candidate, output] = gates_;
    return {.state = output * (1 - squashed_ * squashed_),
            .previous = forget,
            .input = input * (1 - input) * candidate,
            .forget = forget * (1 - forget) * previous_,
            .candidate = (1 - candidate * candidate) * input,
            .output = output * (1 - output) * squashed_};
  }

 private:
  Gates<Real> gates_;
  Real previous_, state_, squashed_;
};

/// The four sums are those of the reset gate, of the update gate, of the input's share of the
/// candidate, and of the hidden state's share, which the reset gate scales. The state is the hidden
/// state before its rounding.
template <class Numerics>
class GruCell {
  using Real = typename Numerics::Real;

 public:
  static constexpr bool kStateIsHidden = true;

  struct Slopes {
    /// The derivatives of the hidden state by each sum, and by the previous state directly.
    Real reset, update, candidate, recurrent, previous;

    HOTLAYERS_HOST_DEVICE CellGradients<Real> backward(Real hidden_grad, Real state_grad) const {
      const Real total = hidden_grad + state_grad;
      return {{reset * total, update * total, candidate * total, recurrent * total},
              previous * total};
    }
  };

  /// The sum that a product has no weights for is dropped, as zero times infinity would be NaN.
  HOTLAYERS_HOST_DEVICE static Gates<Real> of_input(const Gates<Real>& sums) {
    return {sums.input, sums.forget, sums.candidate, 0};
  }
  HOTLAYERS_HOST_DEVICE static Gates<Real> of_hidden(const Gates<Real>& sums) {
    return {sums.input, sums.forget, 0, sums.output};
  }

  HOTLAYERS_HOST_DEVICE GruCell(const Gates<Real>& sums, Real previous)
      : reset_(sigmoid<Numerics>(sums.input)),
        update_(sigmoid<Numerics>(sums.forget)),
        recurrent_(sums.output),
        candidate_(Numerics::tanh(sums.candidate + reset_ * recurrent_)),
        previous_(previous) {}

  HOTLAYERS_HOST_DEVICE Real state() const {
    return candidate_ + update_ * (previous_ - candidate_);
  }
  HOTLAYERS_HOST_DEVICE Real hidden() const { return state(); }

  HOTLAYERS_HOST_DEVICE Slopes slopes() const {
    const Real candidate = (1 - update_) * (1 - candidate_ * candidate_);
    return {.reset = candidate * recurrent_ * reset_ * (1 - reset_),
            .update = (previous_ - candidate_) * update_ * (1 - update_),
            .candidate = candidate,
            .recurrent = candidate * reset_,
            .previous = update_};
  }

 private:
  Real reset_, update_, recurrent_, candidate_, previous_;
};

template <CellKind kKind, class Numerics>
using CellOf = std::conditional_t<kKind == CellKind::kGru, GruCell<Numerics>, LstmCell<Numerics>>;

}  // namespace hotlayers::lstm_detail
