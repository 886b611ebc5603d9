#pragma once

#include <hotlayers/context.h>
#include <hotlayers/error.h>
#include <hotlayers/tensor.h>

#include <initializer_list>
#include <optional>
#include <utility>

#include "core/common.h"

namespace hotlayers {

using NamedViews = std::initializer_list<std::pair<const char*, std::optional<ConstTensorView>>>;

/// Whether two views may share an element.
bool overlap(const ConstTensorView& view, const ConstTensorView& other);

/// Checks an operator's arguments. Every message starts with the operator's name.
class Check {
 public:
  /// Stands for any extent in an expected shape.
  static constexpr int64_t kAny = -1;

  /// A size query looks at shapes alone, so its views need no data.
  enum class Purpose { kRun, kQuery };

  explicit Check(const char* op) : op_(op) {}
  Check(const char* op, const Context& context, Purpose purpose = Purpose::kRun);

  template <class... Parts>
  void that(bool holds, const Parts&... message) const {
    if (!holds) refuse(message...);
  }
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... message) const {
    throw InvalidArgument(concat(op_, ": ", message...));
  }

  void tensor(const char* name, const ConstTensorView& view, const Dims& shape,
              std::initializer_list<DType> dtypes) const;
  void floats(const char* name, const ConstTensorView& view, const Dims& shape) const {
    tensor(name, view, shape,
           {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
  }
  void integers(const char* name, const ConstTensorView& view, const Dims& shape) const {
    tensor(name, view, shape, {DType::kInt32, DType::kInt64});
  }

  void contiguous(const char* name, const ConstTensorView& view) const;
  /// No two elements of an output may share an address.
  void writable(const char* name, const ConstTensorView& view) const;
  void disjoint(const char* name, const ConstTensorView& view, const char* other_name,
                const ConstTensorView& other) const;
  /// For an output that may take an input's place.
  void same_or_disjoint(const char* name, const ConstTensorView& view, const char* other_name,
                        const ConstTensorView& other) const {
    if (view.data != other.data || view.strides != other.strides || view.dtype != other.dtype) {
      disjoint(name, view, other_name, other);
    }
  }
  /// Outputs are disjoint, and each may take an input's place.
  void apart(NamedViews outputs, NamedViews inputs) const;
  void aligned(const char* name, const ConstTensorView& view) const {
    that(is_aligned(view.data), name, " starts at ", view.data,
         ", expected a multiple of 16 bytes");
  }
  void status(const void* status) const {
    that(status != nullptr, "status is null, expected memory on the device");
  }
  void workspace(const Context& context, size_t bytes) const;

  /// The output of either convolution, with what its epilogue takes.
  template <class Args>
  void epilogue(const Args& args, const Dims& shape, DType dtype) const {
    const int64_t channels = shape[shape.size() - 1];
    tensor("output", args.output, shape, {dtype});
    writable("output", args.output);
    if (args.scale) floats("scale", *args.scale, {channels});
    if (args.shift) floats("shift (the bias)", *args.shift, {channels});
    if (const auto& norm = args.batch_norm) {
      floats("the norm's running_mean", norm->running_mean, {channels});
      floats("the norm's running_variance", norm->running_variance, {channels});
      if (norm->weight) floats("the norm's weight", *norm->weight, {channels});
      if (norm->bias) floats("the norm's bias", *norm->bias, {channels});
      that(norm->epsilon >= 0, "epsilon is ", norm->epsilon, ", expected 0 or more");
    }
    if (args.residual) {
      tensor("residual", *args.residual, shape, {dtype});
      same_or_disjoint("output", args.output, "residual", *args.residual);
    }
    if (args.sums) {
      tensor("sums", *args.sums, {2, channels}, {DType::kFloat64});
      writable("sums", *args.sums);
    }
  }

  /// For an argument that lives elsewhere than the rest.
  Check on(Device device) const { return {op_, {.device = device}, purpose_}; }

  /// For views that have no memory yet.
  Check as_query() const { return {op_, {.device = device_}, Purpose::kQuery}; }

  bool runs() const { return purpose_ == Purpose::kRun; }

 private:
  const char* op_;
  Device device_;
  Purpose purpose_ = Purpose::kQuery;
};

}  // namespace hotlayers
