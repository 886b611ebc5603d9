#pragma once

#include <hotlayers/sparse_map.h>

#include "core/gather_table.h"
#include "ops/sparse_map/window.h"

namespace hotlayers::sparse {

struct SitesProblem {
  Window window;
  SiteList input, output;
  SparseStatus* status;
};

struct MapProblem {
  Window window;
  SiteList input, output;
  GatherTable table;
  SparseStatus* status;
};

struct PairsProblem {
  GatherTable table;
  int output_rows;
  int32_t* pairs;
  int32_t* counts;

  HOTLAYERS_HOST_DEVICE int32_t* inputs(int tap) const {
    return pairs + int64_t{tap} * 2 * output_rows;
  }
  HOTLAYERS_HOST_DEVICE int32_t* outputs(int tap) const { return inputs(tap) + output_rows; }
};

void find_sites_cpu(const SitesProblem& problem);
void build_map_cpu(const MapProblem& problem);
void read_pairs_cpu(const PairsProblem& problem);

size_t find_sites_cuda_workspace(const Context& context, const Window& window, int64_t input_rows);
void find_sites_cuda(const Context& context, const SitesProblem& problem);
size_t build_map_cuda_workspace(const Context& context, const Window& window,
                                const SparseMapShape& shape);
void build_map_cuda(const Context& context, const MapProblem& problem);
void read_pairs_cuda(const Context& context, const PairsProblem& problem);

}  // namespace hotlayers::sparse
