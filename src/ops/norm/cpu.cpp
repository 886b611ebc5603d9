#include <algorithm>
#include <cmath>
#include <vector>

#include "core/cpu_types.h"
#include "ops/norm/backend.h"

namespace hotlayers::norms {
namespace {

template <class Real>
using Row = Eigen::Array<Real, Eigen::Dynamic, 1>;

/// Less work than this would take less time than waking a thread.
constexpr int64_t kElementsOfAThread = 1 << 14;

template <class Real>
void load(const Rows& from, int64_t row, Row<Real>& to) {
  cpu::dispatch_float(from.dtype, [&]<class T>(T) {
    const T* first = static_cast<const T*>(from.data) + from.offset(row, 0);
    if (from.column_stride == 1) {
      to = Eigen::Map<const Row<T>>(first, to.size()).template cast<Real>();
      return;
    }
    for (int64_t i = 0; i < to.size(); ++i)
      to[i] = static_cast<Real>(first[i * from.column_stride]);
  });
}

template <class Real>
void store(const Rows& to, int64_t row, const Row<Real>& from) {
  if (!to) return;
  cpu::dispatch_float(to.dtype, [&]<class T>(T) {
    T* first = static_cast<T*>(to.data) + to.offset(row, 0);
    if (to.column_stride == 1) {
      Eigen::Map<Row<T>>(first, from.size()) = from.template cast<T>();
      return;
    }
    for (int64_t i = 0; i < from.size(); ++i) first[i * to.column_stride] = static_cast<T>(from[i]);
  });
}

template <class Real>
Row<Real> parameter(const Rows& rows, int64_t width, Real absent) {
  Row<Real> values = Row<Real>::Constant(width, absent);
  if (rows) load(rows, 0, values);
  return values;
}

/// By chunks, since a plain float32 sum over a wide row loses digits.
template <class Values>
auto mean_of(const Values& values) {
  constexpr int64_t kChunk = 512;
  double sum = 0;
  for (int64_t first = 0; first < values.size(); first += kChunk) {
    sum += values.segment(first, std::min<int64_t>(kChunk, values.size() - first)).sum();
  }
  return static_cast<typename Values::Scalar>(sum / static_cast<double>(values.size()));
}

template <class Real>
void forward(const Forward& problem) {
  const Row<Real> weight = parameter<Real>(problem.weight, problem.width, 1);
  const Row<Real> bias = parameter<Real>(problem.bias, problem.width, 0);
#pragma omp parallel if (problem.rows * problem.width > kElementsOfAThread)
  {
    Row<Real> x(problem.width);
    Row<Real> residual(problem.residual ? problem.width : 0);
#pragma omp for
    for (int64_t row = 0; row < problem.rows; ++row) {
      load(problem.input, row, x);
      if (problem.residual) {
        load(problem.residual, row, residual);
        cpu::dispatch_float(problem.sum.dtype, [&]<class T>(T) {
          x = (x + residual).template cast<T>().template cast<Real>();
        });
        store(problem.sum, row, x);
      }
      // The second round removes what rounding left of a large mean.
      Real mean = 0;
      for (int round = 0; round < 2 && problem.centers(); ++round) {
        const Real rest = mean_of(x);
        x -= rest;
        mean += rest;
      }
      const Real scale = 1 / std::sqrt(mean_of(x.square()) + static_cast<Real>(problem.epsilon));
      if (problem.mean != nullptr) static_cast<Real*>(problem.mean)[row] = mean;
      if (problem.inverse_deviation != nullptr) {
        static_cast<Real*>(problem.inverse_deviation)[row] = scale;
      }
      x = x * scale * weight + bias;
      store(problem.output, row, x);
    }
  }
}

/// Adds the rows' share to the gradients of the parameters.
template <class Real>
void backward_rows(const Backward& problem, const Row<Real>& weight, int64_t first, int64_t end,
                   Row<Real>& weight_grad, Row<Real>& bias_grad) {
  Row<Real> x(problem.width);
  Row<Real> gradient(problem.width);
  for (int64_t row = first; row < end; ++row) {
    load(problem.input, row, x);
    load(problem.output_grad, row, gradient);
    const Real scale = static_cast<const Real*>(problem.inverse_deviation)[row];
    x = (x - (problem.centers() ? static_cast<const Real*>(problem.mean)[row] : 0)) * scale;
    weight_grad += gradient * x;
    bias_grad += gradient;

    gradient *= weight;
    const Real along = mean_of(gradient * x);
    const Real level = problem.centers() ? mean_of(gradient) : 0;
    gradient = (gradient - level - x * along) * scale;
    if (problem.sum_grad) {
      load(problem.sum_grad, row, x);
      gradient += x;
    }
    store(problem.input_grad, row, gradient);
    store(problem.residual_grad, row, gradient);
  }
}

template <class Real>
void backward(const Backward& problem) {
  const Row<Real> weight = parameter<Real>(problem.weight, problem.width, 1);
  // The parts do not depend on the number of threads, so neither do the bits.
  const int64_t parts = std::clamp<int64_t>(
      std::min(problem.rows / 8, problem.rows * problem.width / kElementsOfAThread), 1, 64);
  std::vector<Row<Real>> sums(2 * parts, Row<Real>::Zero(problem.width));
#pragma omp parallel for if (parts > 1)
  for (int64_t part = 0; part < parts; ++part) {
    backward_rows(problem, weight, problem.rows * part / parts, problem.rows * (part + 1) / parts,
                  sums[2 * part], sums[2 * part + 1]);
  }
  for (int64_t i = 2; i < 2 * parts; ++i) sums[i % 2] += sums[i];
  store(problem.weight_grad, 0, sums[0]);
  store(problem.bias_grad, 0, sums[1]);
}

}  // namespace

void run_on_cpu(const Forward& problem) {
  problem.input.dtype == DType::kFloat64 ? forward<double>(problem) : forward<float>(problem);
}

void run_on_cpu(const Backward& problem) {
  problem.input.dtype == DType::kFloat64 ? backward<double>(problem) : backward<float>(problem);
}

}  // namespace hotlayers::norms
