#pragma once

#include <hotlayers/error.h>
#include <torch/csrc/stable/library.h>

#include <stdexcept>
#include <string>

namespace hotlayers::bindings {

/// An operator as torch calls it. Every exception reaches Python as a RuntimeError, so refusals
/// carry a mark, by which hotlayers._native makes them ValueErrors.
template <auto kFunction>
void boxed(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    TORCH_BOX(kFunction)(stack, arguments, results);
  } catch (const InvalidArgument& error) {
    throw std::runtime_error(std::string("invalid argument: ") + error.what());
  }
}

}  // namespace hotlayers::bindings
