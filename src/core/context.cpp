#include <hotlayers/context.h>

#include "core/check.h"
#include "core/common.h"
#include "core/device.h"

namespace hotlayers {

std::string describe_build() {
  return concat("hotlayers " HOTLAYERS_VERSION ", ",
                kHasCuda ? "with " HOTLAYERS_CUDA_BUILD : "CPU only (built without CUDA)");
}

std::string describe_device(const Context& context) {
  const Check check("describe_device", context);
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      const DeviceFacts& facts = device_facts(context.device.index);
      return concat(facts.name, " (sm_", facts.architecture, ", ", facts.multiprocessors, " SMs), ",
                    uses_hopper_path(facts, context.portable) ? "Hopper" : "portable", " path");
    }
  }
  return "CPU, threaded path on Eigen";
}

}  // namespace hotlayers
