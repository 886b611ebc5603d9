#include "ops/lstm/row_products.h"

#include <algorithm>
#include <array>

#include "ops/lstm/for_each.h"
#include "ops/lstm/lengths.h"
#include "ops/sparse_conv/task.h"

namespace hotlayers::lstm_detail {
namespace {

/// A layer's calls are never tuned by timing them.
Context untuned_with(Context context, std::span<std::byte> workspace) {
  context.workspace = workspace;
  context.autotune = false;
  return context;
}

/// Describes the matrices of a batch as a sparse convolution takes them.
struct Views {
  Device device;
  DType dtype;
  int index;

  TensorView rows(const GemmOperand& operand) const {
    TensorView view(advance(operand.data, index * operand.batch_stride, dtype), dtype, device,
                    {operand.rows, operand.columns});
    view.strides = {operand.row_stride, operand.column_stride};
    return view;
  }

  /// With one tap and one group.
  TensorView weight(const GemmOperand& operand) const {
    TensorView view = rows(operand);
    view.shape = {1, 1, operand.rows, operand.columns};
    view.strides = {0, 0, operand.row_stride, operand.column_stride};
    return view;
  }
};

sparse::ConvTask conv_task(const SparseMap& map, const Views& views, const GemmOperand& a,
                           const GemmOperand& b, const GemmOperand& c) {
  return {.map = map,
          .features = views.rows(a),
          .weight = views.weight(b),
          .output = views.rows(c),
          .name = "recurrent layer (real rows)"};
}

sparse::WeightGradTask weight_grad_task(const SparseMap& map, const Correlation& product, int group,
                                        void* left, void* right, void* result) {
  const Views views{map.storage.device, product.dtype, group};
  const Views wide{views.device, accumulator_type(product.dtype), group};
  const auto operand = [&](void* data, int64_t width, int64_t stride) {
    return views.rows({data, product.rows, width, stride, width});
  };
  return {map, operand(right, product.right_width, product.right_stride),
          operand(left, product.left_width, product.left_stride),
          wide.weight(GemmOperand{result, product.left_width, product.right_width}.transposed())};
}

/// The depth and the width of the weights in each product of a pass.
std::vector<std::array<int64_t, 2>> weight_shapes(const Problem& problem, Pass pass) {
  const int64_t gates = int64_t{problem.directions} * problem.padded_gates();
  const int64_t inputs = problem.widest_inputs();
  const int64_t units = problem.padded_units();
  const int64_t outputs = problem.padded_outputs();
  using Shapes = std::vector<std::array<int64_t, 2>>;
  Shapes shapes = pass == Pass::kForward
                      ? Shapes{{inputs, gates}, {units, outputs}}
                      : Shapes{{gates, inputs}, {outputs, units}, {kGates * units, outputs}};
  if (!problem.projects) shapes.resize(1);
  return shapes;
}

/// What cuBLAS keeps of its workspace, if partial sums take the rest.
constexpr size_t kCublasBytes = 64 << 10;

/// In float32, cuBLAS leaves the card idle for a deep product with few results, as a narrow input's
/// gradient is. So it is given so many parts of the depth as a batch.
int parts_of(const Gemm& gemm) {
  constexpr int kLeastDepth = 512;
  if (gemm.dtype != DType::kFloat32 || gemm.batch > 1) return 1;
  const int64_t depth = gemm.a.columns;
  const auto bytes = static_cast<size_t>(gemm.c.rows * gemm.c.columns) * sizeof(float);
  for (int parts = 16; parts >= 4; parts /= 2) {
    // The rows of each part start at a multiple of 16 bytes.
    const bool divides = depth % (int64_t{4} * parts) == 0 && depth / parts >= kLeastDepth;
    if (divides && kCublasBytes + parts * bytes <= gemm.workspace.size()) return parts;
  }
  return 1;
}

void multiply_in_parts(const Context& context, Gemm gemm) {
  const int parts = parts_of(gemm);
  if (parts == 1) return plan_gemm(context, gemm)();
  const GemmOperand result = gemm.c;
  gemm = gemm.in_parts(parts, gemm.workspace.subspan(kCublasBytes).data());
  gemm.workspace = gemm.workspace.first(kCublasBytes);
  plan_gemm(context, gemm)();
  const int64_t size = result.rows * result.columns;
  for_each(context, gemm.dtype,
           AddParts{gemm.c.data, parts, size, result.data, false, size, result.columns,
                    result.row_stride});
}

}  // namespace

RowProducts::RowProducts(Arena& arena, const Context& context, const Problem& problem, Pass pass,
                         bool gathers)
    : problem_(problem), gemm_workspace_(take_gemm_workspace(arena, context, 0, 0)) {
  if (!gathers) return;
  const SparseMapShape shape{problem.rows(), problem.rows(), 1};
  const int64_t size = GatherTable(shape).size();
  const SparseMap map{shape, {arena.take<int32_t>(size), DType::kInt32, context.device, {size}}};
  real_rows_ = map;
  first_slots_ = arena.take<int32_t>(problem.steps + 1);

  // This asks for the most that any kernel needs, which then serves smaller products too.
  Context any_kernel = context;
  any_kernel.autotune = true;
  size_t bytes = 0;
  for (const auto [depth, width] : weight_shapes(problem, pass)) {
    const auto task =
        conv_task(map, {context.device, problem.dtype, 0}, {nullptr, problem.rows(), depth},
                  {nullptr, depth, width}, {nullptr, problem.rows(), width});
    bytes = std::max(bytes, conv_workspace(any_kernel, task));
  }
  gather_workspace_ = arena.take_span(bytes);
}

void RowProducts::list_real_rows(const Context& context, const Lengths& lengths) const {
  if (!real_rows_) return;
  for_each(context, problem_.dtype,
           CountRealRows{first_slots_, problem_.steps, problem_.batch, lengths.of_sequences});
  for_each(context, problem_.dtype,
           ListRealRows{GatherTable(*real_rows_), first_slots_, problem_.steps, problem_.batch,
                        lengths.order});
}

void RowProducts::multiply(const Context& context, const GemmOperand& a, const GemmOperand& b,
                           const GemmOperand& c, int batch) const {
  if (!real_rows_) {
    return multiply_in_parts(context,
                             {problem_.dtype, a, b, c, batch, false, false, gemm_workspace_});
  }
  for (int index = 0; index < batch; ++index) {
    run_conv(untuned_with(context, gather_workspace_),
             conv_task(*real_rows_, {context.device, problem_.dtype, index}, a, b, c));
  }
}

size_t RowProducts::partial_bytes(const Context& context, const Correlation& product) const {
  if (!real_rows_) return product.partial_sums() * size_of(accumulator_type(product.dtype));
  return weight_grad_workspace(
      untuned_with(context, {}),
      weight_grad_task(*real_rows_, product, 0, nullptr, nullptr, nullptr));
}

void RowProducts::correlate(const Context& context, const Correlation& product, void* left,
                            void* right, void* result, std::span<std::byte> partials) const {
  if (!real_rows_) {
    return product.run(context, left, right, result, partials.data(), gemm_workspace_);
  }
  for (int group = 0; group < product.groups; ++group) {
    run_weight_grad(untuned_with(context, partials),
                    weight_grad_task(*real_rows_, product, group, left, right, result));
  }
}

}  // namespace hotlayers::lstm_detail
