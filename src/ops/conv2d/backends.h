#pragma once

#include "ops/conv2d/problem.h"
#include "ops/conv2d/tuning.h"

namespace hotlayers::conv {

void run_cpu(const ConvTask& task);
void run_cpu(const WeightGradTask& task);

size_t cuda_workspace(const ConvTask& task, const ConvPlan& plan);
size_t cuda_workspace(const WeightGradTask& task, const WeightGradPlan& plan);
size_t cuda_workspace(const PointwiseTask& task, const PointwisePlan& plan);
void run_cuda(const Context& context, const PointwiseTask& task, const PointwisePlan& plan);
void run_cuda(const Context& context, const ConvTask& task, const ConvPlan& plan);
void run_cuda(const Context& context, const WeightGradTask& task, const WeightGradPlan& plan);

}  // namespace hotlayers::conv
