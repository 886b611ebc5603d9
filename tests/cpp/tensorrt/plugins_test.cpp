// Each plugin, through TensorRT's interfaces, gives the bits that the C++ API does.

#include <dlfcn.h>
#include <hotlayers/lstm.h>
#include <hotlayers/norm.h>
#include <hotlayers/sparse_conv.h>
#include <hotlayers/sparse_dense.h>
#include <hotlayers/stack.h>

#include "host.h"
#include "layers/layer.h"
#include "sparse_harness.h"

namespace hotlayers::testing {
namespace {

using enum DType;

constexpr std::array kTypes{kFloat32, kFloat16, kBFloat16};
constexpr int kMostRows = 4000;

void expect_same(const Tensor& actual, const Tensor& expected) {
  EXPECT_EQ(actual.view().dtype, expected.view().dtype);
  EXPECT_EQ(actual.view().shape, expected.view().shape);
  EXPECT_EQ(relative_error(actual.read(), expected.read()), 0);
}

ConstTensorView as(const Tensor& tensor, const Dims& shape, const Dims& strides) {
  const TensorView& view = tensor.view();
  return {view.data, view.dtype, view.device, shape, strides};
}

Attributes attributes_of(const SparseGeometry& geometry, const char* kind) {
  Attributes common{{"kind", kind},
                    {"batch_size", static_cast<int>(geometry.batch_size)},
                    {"spatial_shape", geometry.spatial_shape},
                    {"kernel_size", geometry.kernel_size}};
  if (geometry.stride.empty()) return common;
  return common + Attributes{{"stride", geometry.stride}, {"padding", geometry.padding}};
}

class Plugins : public SparseTest {
 protected:
  Tensor random(DType dtype, const Dims& shape) {
    return random_tensor(device(), dtype, shape, random_);
  }
  static Tensor blank(DType dtype, const Dims& shape) { return {device(), dtype, shape}; }
  static Tensor indices_of(const std::vector<Cell>& cells) {
    return {device(), kInt32, {std::ssize(cells), 4}, flatten(cells)};
  }

  /// Convolves through `map`, the output of a plugin, and through the API's own map.
  void check_convolution(const SparseGeometry& geometry, const std::vector<Cell>& cells,
                         const Tensor& map, const Tensor& output_indices) {
    const int64_t rows = output_indices.view().shape[0];
    const BuiltMap built = build(geometry, cells, 0, kInt32, rows);
    const Dims largest_map{kMostRows + 512, map.view().shape[1]};
    for (const auto& [dtype, in, out] : {std::tuple(kFloat32, 5, 7), std::tuple(kFloat16, 64, 128),
                                         std::tuple(kBFloat16, 16, 32)}) {
      Engine engine("HotlayersSparseConv", device(),
                    {{"has_scale", 1}, {"has_shift", 1}, {"has_residual", 1}, {"relu", 1}},
                    {{dtype, {kMostRows, in}},
                     {dtype, {out, 3, 3, 3, in}},
                     {kInt32, largest_map},
                     {kInt32, {kMostRows, 4}},
                     {kInt32, {kMostRows, 4}},
                     {kFloat32, {out}},
                     {kFloat32, {out}},
                     {dtype, {kMostRows, out}}});
      const Tensor features = random(dtype, {std::ssize(cells), in});
      const Tensor weight = random(dtype, {out, 3, 3, 3, in});
      const Tensor scale = random(kFloat32, {out});
      const Tensor shift = random(kFloat32, {out});
      const Tensor residual = random(dtype, {rows, out});
      const Tensor expected = blank(dtype, {rows, out});
      const SparseConvArgs args{.map = built.map,
                                .features = features.view(),
                                .weight = as(weight, {27, in, out}, {in, 1, 27 * in}),
                                .output = expected.view(),
                                .scale = scale.view(),
                                .shift = shift.view(),
                                .residual = residual.view(),
                                .relu = true};
      const size_t bytes = sparse_conv_workspace(context(), args);
      EXPECT_LE(bytes, engine.workspace_bytes());
      sparse_conv(context(bytes), args);
      expect_same(engine.run({features, weight, map, indices_of(cells), output_indices, scale,
                              shift, residual})[0],
                  expected);
    }
  }
};

HOTLAYERS_ON_BACKENDS(Plugins);

TEST_P(Plugins, Stack) {
  for (const DType dtype : kTypes) {
    Engine engine("HotlayersStack", device(), {{"axis", -2}, {"num_stack", 3}, {"with_fp16", 1}},
                  std::vector(3, Profile{dtype, {64, 33}}));
    for (const int64_t rows : {64, 5, 0}) {
      const std::vector inputs{random(dtype, {rows, 33}), random(dtype, {rows, 33}),
                               random(dtype, {rows, 33})};
      const std::array<ConstTensorView, 3> views{inputs[0].view(), inputs[1].view(),
                                                 inputs[2].view()};
      const Tensor expected = blank(dtype, {rows, 3, 33});
      stack(context(), views, 1, expected.view());
      expect_same(engine.run(inputs)[0], expected);
    }
  }
}

TEST_P(Plugins, LayerNorm) {
  for (const auto& [dtype, width, rms] :
       {std::tuple(kFloat32, 257, 0), std::tuple(kFloat16, 768, 1),
        std::tuple(kBFloat16, 40'000, 0)}) {
    const Profile rows_at_most{dtype, {20, width}};
    Engine engine("HotlayersLayerNorm", device(),
                  {{"normalized_shape", width},
                   {"epsilon", 0.25F},
                   {"rms", rms},
                   {"has_weight", 1},
                   {"has_bias", 1},
                   {"has_residual", 1}},
                  {rows_at_most, {kFloat32, {width}}, {kFloat32, {width}}, rows_at_most});
    for (const int64_t rows : {20, 1}) {
      const std::vector inputs{random(dtype, {rows, width}), random(kFloat32, {width}),
                               random(kFloat32, {width}), random(dtype, {rows, width})};
      const Tensor output = blank(dtype, {rows, width});
      const Tensor sum = blank(dtype, {rows, width});
      const NormalizeArgs args{.kind = rms == 1 ? Norm::kRms : Norm::kLayer,
                               .input = inputs[0].view(),
                               .output = output.view(),
                               .weight = inputs[1].view(),
                               .bias = inputs[2].view(),
                               .epsilon = 0.25,
                               .residual = inputs[3].view(),
                               .sum = sum.view()};
      const size_t bytes = normalize_workspace(context(), args);
      EXPECT_LE(bytes, engine.workspace_bytes());
      normalize(context(bytes), args);
      const std::vector<Tensor> actual = engine.run(inputs);
      expect_same(actual[0], output);
      expect_same(actual[1], sum);
    }
  }
}

TEST_P(Plugins, Lstm) {
  for (const auto& [dtype, units] :
       {std::pair(kFloat32, 20), std::pair(kFloat16, 512), std::pair(kBFloat16, 128)}) {
    const Profile state{dtype, {2, 9, units}};
    std::vector<Profile> profile{{dtype, {12, 9, 24}}, state, state, {kInt32, {9}}};
    std::vector<Tensor> weights;
    std::vector<ConstTensorView> weight_views;
    for (int direction = 0; direction < 2; ++direction) {
      for (const Dims& shape :
           {Dims{4 * units, 24}, Dims{4 * units, units}, Dims{4 * units}, Dims{4 * units}}) {
        profile.push_back({dtype, shape});
        weight_views.emplace_back(weights.emplace_back(random(dtype, shape)).view());
      }
    }
    Engine engine("HotlayersLstm", device(),
                  {{"input_size", 24},
                   {"hidden_size", units},
                   {"num_layers", 1},
                   {"direction", "bidirectional"},
                   {"has_bias", 1},
                   {"has_state", 1},
                   {"has_lengths", 1}},
                  profile);
    if (device().is_cuda()) {
      EXPECT_NE(dlopen("libcublasLt.so.13", RTLD_NOW | RTLD_NOLOAD), nullptr) << "before enqueue";
    }

    for (const auto& [steps, batch] : {std::pair(12, 9), std::pair(3, 2)}) {
      Values lengths(batch, steps);
      lengths[1] = 1;
      std::vector inputs{random(dtype, {steps, batch, 24}), random(dtype, {2, batch, units}),
                         random(dtype, {2, batch, units}),
                         Tensor(device(), kInt32, {batch}, lengths)};
      const std::array expected{blank(dtype, {steps, batch, 2 * units}),
                                blank(dtype, {2, batch, units}), blank(dtype, {2, batch, units})};
      LstmArgs args{{{24, units, 1, LstmConfig::Direction::kBoth},
                     inputs[0].view(),
                     weight_views,
                     inputs[1].view(),
                     inputs[2].view(),
                     inputs[3].view()},
                    expected[0].view(),
                    expected[1].view(),
                    expected[2].view()};
      args.inputs.skip_padding = !device().is_cuda();
      lstm(context(lstm_workspace(context(), args)), args);
      inputs.insert(inputs.end(), weights.begin(), weights.end());
      for (size_t i = 0; const Tensor& actual : engine.run(inputs)) {
        expect_same(actual, expected.at(i++));
      }
    }
  }
}

TEST_P(Plugins, AnLstmsWorkspaceServesEverySmallerShape) {
  for (const int units : {64, 320, 1024, 3000}) {
    const auto shapeless = [](const Dims& shape) {
      return TensorView(nullptr, kFloat16, device(), shape);
    };
    const Engine engine(
        "HotlayersLstm", device(),
        {{"input_size", 8}, {"hidden_size", units}, {"num_layers", 1}, {"direction", "forward"}},
        {{kFloat16, {4, 300, 8}}, {kFloat16, {4 * units, 8}}, {kFloat16, {4 * units, units}}});
    for (int steps = 0; steps <= 4; ++steps) {
      for (int batch = 1; batch <= 300; ++batch) {
        const LstmArgs args{
            {{.input_size = 8, .hidden_size = units, .bias = false}, shapeless({steps, batch, 8})},
            shapeless({steps, batch, units})};
        ASSERT_LE(lstm_workspace(context(), args), engine.workspace_bytes());
      }
    }
  }
}

TEST_P(Plugins, SubmanifoldConvolution) {
  const SparseGeometry geometry = submanifold({12, 20, 24}, {3, 3, 3});
  Engine maps("HotlayersSparseMap", device(), attributes_of(geometry, "submanifold"),
              {{kInt32, {kMostRows, 4}}});
  for (const int rows : {kMostRows, 300, 0}) {
    const std::vector<Cell> cells = random_cells(geometry, rows);
    const std::vector<Tensor> map = maps.run({indices_of(cells)});
    EXPECT_EQ(read_status(map[1]).rows, rows);
    EXPECT_EQ(read_status(map[1]).invalid_row, -1);
    check_convolution(geometry, cells, map[0], indices_of(cells));
  }
}

TEST_P(Plugins, StridedConvolution) {
  const SparseGeometry geometry = regular({12, 20, 24}, {3, 3, 3}, {2, 2, 2}, {1, 1, 1}, {1, 1, 1});
  const Attributes window = attributes_of(geometry, "regular");
  const Profile indices{kInt32, {kMostRows, 4}};
  Engine sites("HotlayersSparseMap", device(), window + Attributes{{"max_rows", kMostRows}},
               {indices});
  Engine maps("HotlayersSparseMap", device(), window + Attributes{{"output_sorted", 1}},
              {indices, indices});
  for (const int rows : {kMostRows, 40, 0}) {
    const std::vector<Cell> cells = random_cells(geometry, rows);
    const Tensor found = sites.run({indices_of(cells)})[0];
    expect_same(found, indices_of(PlainMap(geometry, cells).outputs));
    check_convolution(geometry, cells, maps.run({indices_of(cells), found})[0], found);
  }
}

TEST_P(Plugins, ReadersOfAMapSurviveAnyContentsAndAnEarlierEnginesWorkspace) {
  const SparseGeometry geometry = submanifold({12, 20, 24}, {3, 3, 3});
  const Tensor indices = indices_of(random_cells(geometry, 300));
  const Profile sites{kInt32, {300, 4}};
  Engine maps("HotlayersSparseMap", device(), attributes_of(geometry, "submanifold"), {sites});
  const Tensor map = maps.run({indices})[0];
  const Dims& map_shape = map.view().shape;
  Engine pool("HotlayersSparsePool", device(), {{"pooling", "average"}, {"taps", 27}},
              {{kFloat32, {300, 8}}, {kInt32, map_shape}, sites});
  const Tensor twos(device(), kFloat32, {300, 8}, Values(300 * 8, 2));
  expect_same(pool.run({twos, map, indices})[0], twos);

  Engine conv(
      "HotlayersSparseConv", device(), {},
      {{kFloat32, {300, 8}}, {kFloat32, {8, 3, 3, 3, 8}}, {kInt32, map_shape}, sites, sites});
  const Tensor weight = random(kFloat32, {8, 3, 3, 3, 8});
  const Tensor expected = conv.run({twos, weight, map, indices, indices})[0];
  // The count is in range, and so only the check of each slot stands between these and a crash.
  Values bits(map.read().size(), 2e9);
  bits[0] = 300;
  const Tensor arbitrary(device(), kInt32, map_shape, bits);
  for (const bool is_earlier : {false, true}) {
    if (is_earlier) conv.forget_workspace();
    conv.enqueue({twos, weight, arbitrary, indices, indices});
    pool.enqueue({twos, arbitrary, indices});
    expect_same(conv.run({twos, weight, map, indices, indices})[0], expected);
  }
}

TEST_P(Plugins, AnOverflowStaysWithinTheCapacityAndIsReported) {
  const SparseGeometry geometry = regular({12, 20, 24}, {3, 3, 3}, {2, 2, 2}, {1, 1, 1}, {1, 1, 1});
  Engine sites("HotlayersSparseMap", device(),
               attributes_of(geometry, "regular") + Attributes{{"max_rows", 10}},
               {{kInt32, {100, 4}}});
  const std::vector<Cell> cells = random_cells(geometry, 100);
  const std::vector<Tensor> outputs = sites.run({indices_of(cells)});
  EXPECT_EQ(outputs[0].view().shape, (Dims{10, 4}));
  EXPECT_EQ(read_status(outputs[2]).rows_needed, PlainMap(geometry, cells).outputs.size());
}

TEST_P(Plugins, SparseToDense) {
  SparseGeometry geometry = submanifold({3, 4, 5}, {1, 1, 1});
  geometry.batch_size = 2;
  for (const DType dtype : kTypes) {
    Engine engine("HotlayersSparseToDense", device(),
                  {{"batch_size", 2}, {"spatial_shape", geometry.spatial_shape}},
                  {{dtype, {90, 7}}, {kInt32, {90, 4}}});
    for (const int rows : {90, 11, 0}) {
      const Tensor features = random(dtype, {rows, 7});
      const Tensor indices = indices_of(random_cells(geometry, rows));
      const Tensor expected(device(), dtype, {2, 7, 3, 4, 5}, Values(2 * 7 * 60));
      const TensorView dense(expected.view().data, dtype, device(), {2, 3, 4, 5, 7},
                             {420, 20, 5, 1, 60});
      const Tensor status = new_status();
      scatter_to_dense(context(sparse_dense_workspace(context(), dense.shape, rows)),
                       {indices.view()}, features.view(), dense, status.data<SparseStatus>());
      expect_same(engine.run({features, indices})[0], expected);
    }
  }
}

TEST_P(Plugins, ARefusedEnqueueIsLoggedAndTheNextWorks) {
  Engine engine("HotlayersStack", device(), {{"axis", 0}}, std::vector(2, Profile{kFloat32, {9}}));
  const Tensor first(device(), kFloat32, {2}, {1, 2});
  try {
    engine.run({first, random(kFloat32, {5})});
    ADD_FAILURE() << "it was not refused";
  } catch (const std::runtime_error& error) {
    EXPECT_STREQ(
        error.what(),
        "enqueue failed: HotlayersStack 'node': stack: inputs[1] has shape [5], expected [2]");
  }
  EXPECT_EQ(engine.run({first, first})[0].read(), (Values{1, 2, 1, 2}));
}

TEST(Creators, LogABadFieldByNameAndMakeNothing) {
  const auto refused = [](const char* name, const Attributes& attributes) {
    EXPECT_EQ(create_plugin(find_creator(name, Device::cuda()), attributes), nullptr);
    return take_log();
  };
  EXPECT_EQ(refused("HotlayersLstm", {}), "HotlayersLstm 'node': field input_size is missing");
  EXPECT_EQ(refused("HotlayersStack", {{"axis", "0"}}),
            "HotlayersStack 'node': field axis is text, expected int32");
  for (const plugins::Schema* schema : plugins::kSchemas) {
    const char* name = schema->name;
    EXPECT_NE(refused(name, {{"colour", 1}}).find("'colour' is unknown"), std::string::npos);
    EXPECT_NE(refused(name, {{"format_version", 2}}).find("format_version is 2"),
              std::string::npos);
  }
}

}  // namespace
}  // namespace hotlayers::testing
