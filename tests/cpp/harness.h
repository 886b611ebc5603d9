#pragma once

#include <gtest/gtest.h>
#include <hotlayers/context.h>
#include <hotlayers/error.h>
#include <hotlayers/tensor.h>

#include <memory>
#include <random>
#include <string>
#include <vector>

namespace hotlayers::testing {

using Values = std::vector<double>;

inline constexpr std::array kFloatTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                        DType::kFloat64};

bool has_gpu();

/// A contiguous tensor that owns its memory. It starts as all ones: NaN, or -1.
class Tensor {
 public:
  Tensor(Device device, DType dtype, const Dims& shape);
  Tensor(Device device, DType dtype, const Dims& shape, const Values& values);

  const TensorView& view() const { return view_; }
  template <class T>
  T* data() const {
    return static_cast<T*>(view_.data);
  }
  void write(const Values& values) const;
  Values read() const;

 private:
  int64_t size_;
  std::shared_ptr<void> memory_;
  TensorView view_;
};

Values random_values(std::mt19937& random, int64_t count);
Tensor random_tensor(Device device, DType dtype, const Dims& shape, std::mt19937& random);

/// |actual - expected| / |expected| in the 2-norm. A NaN fails every comparison.
double relative_error(const Values& actual, const Values& expected);

/// A few units of rounding of `dtype`.
double tolerance(DType dtype);

/// The message of the InvalidArgument that `call` throws.
template <class Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "it was not refused";
}

/// Runs a suite on each backend. Without a GPU, that half is skipped.
class OnBackends : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override;

  static Device device() { return GetParam(); }
  static Context context() { return {.device = device()}; }
  /// A context with exactly this much workspace, poisoned.
  Context context(size_t workspace_bytes);

  std::mt19937 random_{2};

 private:
  std::vector<Tensor> workspaces_;
};

#define HOTLAYERS_ON_BACKENDS(Suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::Values(Device::cpu(), Device::cuda()), \
                           [](const auto& each) { return each.param.is_cuda() ? "Gpu" : "Cpu"; })

}  // namespace hotlayers::testing
