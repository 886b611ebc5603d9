#include <algorithm>
#include <vector>

#include "core/cpu_scale_and_shift.h"
#include "core/cpu_types.h"
#include "ops/conv2d/backends.h"
#include "ops/conv2d/walk.h"

namespace hotlayers::conv {
namespace {

using cpu::DenseMatrix;

/// Work is cut by fixed sizes, so that results do not depend on the number of threads.
constexpr int kTileSlots = 128;

using cpu::Row;

/// Reads and writes whole pixels as `Sum`s, so that only these loops are compiled for every type.
template <class Sum>
class Pixels {
 public:
  explicit Pixels(const ConstTensorView& view, const std::optional<Conv2dPrologue>& prologue = {})
      : view_(view), prologue_(prologue) {}

  int64_t channels() const { return view_.shape[3]; }

  void read(int pixel, Sum* to) const {
    if (pixel == Walk::kNone) return void(std::fill_n(to, channels(), Sum{0}));
    cpu::dispatch_float(view_.dtype, [&]<class T>(T) {
      const T* from = address<T>(pixel);
      for (int64_t i = 0; i < channels(); ++i) to[i] = static_cast<Sum>(from[i * view_.strides[3]]);
      if (!prologue_) return;
      const auto* scale = static_cast<const Sum*>(prologue_->scale.data);
      const auto* shift = static_cast<const Sum*>(prologue_->shift.data);
      for (int64_t i = 0; i < channels(); ++i) {
        const Sum value = std::fma(to[i], scale[i], shift[i]);
        to[i] = static_cast<Sum>(static_cast<T>(value < 0 ? 0 : value));
      }
    });
  }

  /// Leaves `values` as they were stored.
  void write(int pixel, Sum* values) const {
    cpu::dispatch_float(view_.dtype, [&]<class T>(T) {
      T* to = address<T>(pixel);
      for (int64_t i = 0; i < channels(); ++i) {
        values[i] = static_cast<Sum>(to[i * view_.strides[3]] = static_cast<T>(values[i]));
      }
    });
  }

 private:
  template <class T>
  T* address(int pixel) const {
    const int64_t line = pixel / view_.shape[2];
    return static_cast<T*>(const_cast<void*>(view_.data)) +
           line / view_.shape[1] * view_.strides[0] + line % view_.shape[1] * view_.strides[1] +
           pixel % view_.shape[2] * view_.strides[2];
  }

  ConstTensorView view_;
  std::optional<Conv2dPrologue> prologue_;
};

template <class Sum>
DenseMatrix<Sum> gather(const Pixels<Sum>& pixels, const Walk& walk, int first, Walk::Pair offset) {
  DenseMatrix<Sum> rows(std::min(kTileSlots, walk.slots() - first), pixels.channels());
  for (int i = 0; i < rows.rows(); ++i) {
    pixels.read(walk.source(walk.position(first + i), offset), &rows(i, 0));
  }
  return rows;
}

int64_t weight_offset(const ConstTensorView& weight, int64_t output, int tap, int64_t input) {
  return output * weight.strides[0] + tap / weight.shape[2] * weight.strides[1] +
         tap % weight.shape[2] * weight.strides[2] + input * weight.strides[3];
}

template <class Sum>
class Convolution {
 public:
  explicit Convolution(const ConvTask& task)
      : args_(task.args),
        walk_(task.problem),
        source_(args_.input, args_.prologue),
        target_(args_.output),
        group_sources_(source_.channels() / args_.options.groups),
        group_targets_(target_.channels() / args_.options.groups),
        weights_(walk_.taps() * group_sources_, target_.channels()),
        columns_(args_, target_.channels()) {
    cpu::dispatch_float(task.problem.dtype, [&]<class T>(T) {
#pragma omp parallel for
      for (int64_t row = 0; row < weights_.rows(); ++row) {
        const auto tap = static_cast<int>(row / group_sources_);
        const int64_t source = row % group_sources_;
        for (int64_t target = 0; target < weights_.cols(); ++target) {
          const int64_t at =
              task.problem.is_transposed()
                  ? weight_offset(args_.weight, target / group_targets_ * group_sources_ + source,
                                  tap, target % group_targets_)
                  : weight_offset(args_.weight, target, tap, source);
          weights_(row, target) = static_cast<Sum>(cpu::rounded<T>(cpu::load(args_.weight, at)));
        }
      }
    });
  }

  void run() const {
    const int phase_tiles = ceil_div(walk_.slots(), kTileSlots);
    const int tiles = phase_tiles * walk_.phases();
    DenseMatrix<double> sums = DenseMatrix<double>::Zero(2, target_.channels());
#pragma omp parallel for ordered schedule(static, 1)
    for (int tile = 0; tile < tiles; ++tile) {
      const Walk::Pair phase = walk_.phase(tile / phase_tiles);
      const int first = tile % phase_tiles * kTileSlots;
      DenseMatrix<Sum> results = multiply(first, phase);
      finish(first, phase, results);
      if (!args_.sums) continue;
      DenseMatrix<double> own(2, results.cols());
      own.row(0) = results.template cast<double>().colwise().sum();
      own.row(1) = results.template cast<double>().colwise().squaredNorm();
#pragma omp ordered
      sums += own;
    }
    if (args_.sums) cpu::fill(Matrix<double>(*args_.sums), sums);
  }

 private:
  DenseMatrix<Sum> multiply(int first, Walk::Pair phase) const {
    DenseMatrix<Sum> results =
        DenseMatrix<Sum>::Zero(std::min(kTileSlots, walk_.slots() - first), target_.channels());
    for (int tap = 0; tap < walk_.taps(); ++tap) {
      const Walk::Pair offset = walk_.offset(phase, tap);
      if (!Walk::is_used(offset)) continue;
      const DenseMatrix<Sum> rows = gather(source_, walk_, first, offset);
      for (int64_t group = 0; group < args_.options.groups; ++group) {
        results.middleCols(group * group_targets_, group_targets_).noalias() +=
            rows.middleCols(group * group_sources_, group_sources_) *
            weights_.block(tap * group_sources_, group * group_targets_, group_sources_,
                           group_targets_);
      }
    }
    return results;
  }

  void finish(int first, Walk::Pair phase, DenseMatrix<Sum>& results) const {
    Row<Sum> residual = Row<Sum>::Zero(results.cols());
    for (int i = 0; i < results.rows(); ++i) {
      const int pixel = walk_.target(walk_.position(first + i), phase);
      if (pixel == Walk::kNone) continue;
      if (args_.residual) Pixels<Sum>(*args_.residual).read(pixel, residual.data());
      auto row = results.row(i).array();
      row = row * columns_.scale + columns_.shift + residual;
      if (args_.relu) row = (row < 0).select(0, row);
      target_.write(pixel, &results(i, 0));
    }
  }

  const Conv2dArgs& args_;
  Walk walk_;
  Pixels<Sum> source_, target_;
  int64_t group_sources_, group_targets_;
  /// [tap][source channel of a group][target channel]
  DenseMatrix<Sum> weights_;
  cpu::ScaleAndShift<Sum> columns_;
};

/// One tap's gradient over a range of slots, as [Cout][Cin / groups].
template <class Sum>
DenseMatrix<double> tap_gradient(const WeightGradTask& task, int tap, int64_t begin, int64_t end) {
  const Walk walk(task.problem);
  const Pixels<Sum> input(task.input, task.prologue);
  const Pixels<Sum> output_grad(task.output_grad);
  const int64_t inputs = task.weight_grad.shape[3];
  const int64_t groups = input.channels() / inputs;
  const int64_t outputs = output_grad.channels() / groups;
  DenseMatrix<double> total = DenseMatrix<double>::Zero(output_grad.channels(), inputs);
  DenseMatrix<Sum> product(outputs, inputs);
  for (auto first = static_cast<int>(begin); first < end; first += kTileSlots) {
    const DenseMatrix<Sum> x = gather(input, walk, first, walk.offset({}, tap));
    DenseMatrix<Sum> dy(x.rows(), output_grad.channels());
    for (int i = 0; i < dy.rows(); ++i) output_grad.read(first + i, &dy(i, 0));
    for (int64_t group = 0; group < groups; ++group) {
      product.noalias() = dy.middleCols(group * outputs, outputs).transpose() *
                          x.middleCols(group * inputs, inputs);
      total.middleRows(group * outputs, outputs) += product.template cast<double>();
    }
  }
  return total;
}

}  // namespace

void run_cpu(const ConvTask& task) {
  if (task.problem.dtype == DType::kFloat64) return Convolution<double>(task).run();
  Convolution<float>(task).run();
}

void run_cpu(const WeightGradTask& task) {
  constexpr int kLeastTasks = 32;
  const int64_t slots = task.problem.output_pixels();
  const int taps = task.problem.taps();
  const int64_t span = round_up(slots / ceil_div(kLeastTasks, taps) + 1, int64_t{8} * kTileSlots);
  const int64_t parts = std::max<int64_t>(1, ceil_div(slots, span));
  const auto gradient =
      task.problem.dtype == DType::kFloat64 ? tap_gradient<double> : tap_gradient<float>;

  DenseMatrix<double> total;
#pragma omp parallel for ordered schedule(static, 1)
  for (int64_t job = 0; job < taps * parts; ++job) {
    const auto tap = static_cast<int>(job / parts);
    const int64_t part = job % parts;
    const DenseMatrix<double> own =
        gradient(task, tap, part * span, std::min(slots, (part + 1) * span));
#pragma omp ordered
    {
      total = part == 0 ? own : total + own;
      for (int64_t i = 0; part == parts - 1 && i < total.size(); ++i) {
        const int64_t at = weight_offset(task.weight_grad, i / total.cols(), tap, i % total.cols());
        cpu::store(task.weight_grad, at, total.data()[i]);
      }
    }
  }
}

}  // namespace hotlayers::conv
