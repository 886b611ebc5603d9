#pragma once

#include <hotlayers/export.h>

#include <stdexcept>

namespace hotlayers {

/// A call was refused before it wrote anything. The message names the operator and the argument.
class HOTLAYERS_API InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The CUDA runtime failed, or the device cannot run this build.
class HOTLAYERS_API DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace hotlayers
