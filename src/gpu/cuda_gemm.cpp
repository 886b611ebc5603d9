#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <hotlayers/error.h>

#include <array>
#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "core/common.h"
#include "core/gemm.h"
#include "core/tuning_cache.h"
#include "gpu/cuda_blas_library.h"

namespace hotlayers {
namespace {

#define HOTLAYERS_CUBLAS(name)                                                              \
  ([] {                                                                                     \
    static auto* const function =                                                           \
        reinterpret_cast<decltype(&cublasLt##name)>(gpu::find_in_cublas("cublasLt" #name)); \
    return function;                                                                        \
  }())

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw DeviceError(
      concat("hotlayers: cuBLAS reported: ", HOTLAYERS_CUBLAS(GetStatusString)(status)));
}

/// Handles are safe to share between threads, and live as long as the process.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle != nullptr) return handle;
  // The first call may come during a capture, which forbids what cuBLAS does to set itself up.
  const auto create = HOTLAYERS_CUBLAS(Create);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cublasStatus_t status = create(&handle);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status);
  return handle;
}

cudaDataType_t cuda_type(DType dtype) {
  if (dtype == DType::kFloat16) return CUDA_R_16F;
  if (dtype == DType::kBFloat16) return CUDA_R_16BF;
  return dtype == DType::kFloat32 ? CUDA_R_32F : CUDA_R_64F;
}

/// cuBLAS stores by column, so it sees a matrix with contiguous rows as its transpose. Every
/// product is therefore given to it as c' = b' x a'.
auto layout_of(const GemmOperand& operand, DType dtype, int32_t batch) {
  const GemmOperand stored = operand.column_stride == 1 ? operand : operand.transposed();
  cublasLtMatrixLayout_t layout = nullptr;
  check(HOTLAYERS_CUBLAS(MatrixLayoutCreate)(&layout, cuda_type(dtype), stored.columns, stored.rows,
                                             stored.row_stride));
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> owner(layout,
                                                      HOTLAYERS_CUBLAS(MatrixLayoutDestroy));
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(HOTLAYERS_CUBLAS(MatrixLayoutSetAttribute)(layout, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch > 1 ? operand.batch_stride : 0);
  return owner;
}

auto operation_of(const Gemm& gemm, bool allow_tf32) {
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  if (gemm.dtype == DType::kFloat64) compute = CUBLAS_COMPUTE_64F;
  if (gemm.dtype == DType::kFloat32 && allow_tf32) compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  cublasLtMatmulDesc_t operation = nullptr;
  check(HOTLAYERS_CUBLAS(MatmulDescCreate)(&operation, compute,
                                           cuda_type(accumulator_type(gemm.dtype))));
  std::shared_ptr<cublasLtMatmulDescOpaque_t> owner(operation, HOTLAYERS_CUBLAS(MatmulDescDestroy));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const GemmOperand& operand) {
    const int32_t value = operand.column_stride == 1 ? CUBLAS_OP_N : CUBLAS_OP_T;
    check(HOTLAYERS_CUBLAS(MatmulDescSetAttribute)(operation, attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b);
  set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a);
  return owner;
}

/// The bytes that all the rows of a, b and c are aligned to, up to 16.
std::array<uint32_t, 3> alignments_of(const Gemm& gemm) {
  const auto of = [](const GemmOperand& operand, DType dtype) {
    const int64_t stride = operand.column_stride == 1 ? operand.row_stride : operand.column_stride;
    const uint64_t bits = reinterpret_cast<uintptr_t>(operand.data) | stride * size_of(dtype) | 16;
    return 1U << std::countr_zero(bits);
  };
  return {of(gemm.a, gemm.dtype), of(gemm.b, gemm.dtype),
          of(gemm.c, gemm.wide_result ? accumulator_type(gemm.dtype) : gemm.dtype)};
}

auto preference_of(const Gemm& gemm) {
  cublasLtMatmulPreference_t preference = nullptr;
  check(HOTLAYERS_CUBLAS(MatmulPreferenceCreate)(&preference));
  std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> owner(
      preference, HOTLAYERS_CUBLAS(MatmulPreferenceDestroy));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(HOTLAYERS_CUBLAS(MatmulPreferenceSetAttribute)(preference, attribute, &value,
                                                         sizeof value));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{gemm.workspace.size()});
  // The other schemes round partial sums to the result's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  const auto [a, b, c] = alignments_of(gemm);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c);
  return owner;
}

/// cuBLAS's description of a product, and its choice of a kernel. It holds no addresses.
class Plan {
 public:
  Plan(const Context& context, const Gemm& gemm)
      : handle_(handle_of(context.device.index)),
        operation_(operation_of(gemm, context.allow_tf32)),
        a_(layout_of(gemm.a, gemm.dtype, gemm.batch)),
        b_(layout_of(gemm.b, gemm.dtype, gemm.batch)),
        c_(layout_of(gemm.c, gemm.wide_result ? accumulator_type(gemm.dtype) : gemm.dtype,
                     gemm.batch)) {
    int found = 0;
    check(HOTLAYERS_CUBLAS(MatmulAlgoGetHeuristic)(handle_, operation_.get(), b_.get(), a_.get(),
                                                   c_.get(), c_.get(), preference_of(gemm).get(), 1,
                                                   &choice_, &found));
    if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED);
  }

  template <class Scale>
  void run(const Gemm& gemm, cudaStream_t stream) const {
    const Scale alpha = 1;
    const Scale beta = gemm.accumulate ? 1 : 0;
    check(HOTLAYERS_CUBLAS(Matmul)(handle_, operation_.get(), &alpha, gemm.b.data, b_.get(),
                                   gemm.a.data, a_.get(), &beta, gemm.c.data, c_.get(), gemm.c.data,
                                   c_.get(), &choice_.algo, gemm.workspace.data(),
                                   gemm.workspace.size(), stream));
  }

 private:
  cublasLtHandle_t handle_;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a_, b_, c_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

/// Making a plan takes the host as long as running it.
Plan cached_plan(const Context& context, const Gemm& gemm) {
  const auto layout = [](const GemmOperand& each) {
    return std::array{each.rows, each.columns, each.row_stride, each.batch_stride,
                      each.column_stride};
  };
  const std::tuple key(layout(gemm.a), layout(gemm.b), layout(gemm.c), gemm.dtype, gemm.batch,
                       gemm.wide_result, alignments_of(gemm), gemm.workspace.size(),
                       context.allow_tf32, context.device.index);
  // It is never destroyed, since cuBLAS may be gone by then.
  static auto& cache = *new TuningCache<std::decay_t<decltype(key)>, Plan>;
  const std::optional<Plan> found = cache.find(key);
  return found ? *found : cache.insert(key, Plan(context, gemm));
}

}  // namespace

std::function<void()> plan_gemm_cuda(const Context& context, const Gemm& gemm) {
  return [plan = cached_plan(context, gemm), gemm, stream = context.stream] {
    gemm.dtype == DType::kFloat64 ? plan.run<double>(gemm, stream) : plan.run<float>(gemm, stream);
  };
}

}  // namespace hotlayers
