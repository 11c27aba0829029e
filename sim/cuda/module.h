// Modules and libraries, and the functions in them. Their code is never read, only its names.
#pragma once

#include <map>

#include "cuda/context.h"

namespace sim::cuda {

enum class Behaviour : uint8_t { kOther, kSpin, kCompute, kMeet, kFault };

// The values that a program has set, by CUfunction_attribute.
using FunctionAttributes = std::map<int, int>;

struct Function : Object {
  Function(Behaviour what, int gpu) : behaviour(what), local_memory(gpu) {}

  Behaviour behaviour;
  Charge local_memory;
  bool launched = false;
  FunctionAttributes attributes;
  // Set ahead of the launch calls from before CUDA 4.
  Dimensions block{1, 1, 1};
  std::array<char, 64> arguments{};
};

struct Library;

// A library's function, in no context yet.
struct Kernel : Object {
  Kernel(Library& in, std::string called) : library(in), name(std::move(called)) {}

  Library& library;
  std::string name;
  std::map<int, FunctionAttributes> attributes;  // By GPU.
};

// The handle may be a Kernel's, whose library is then loaded into the context if need be.
Function& find_function(Handle handle, Context& context);

}  // namespace sim::cuda
