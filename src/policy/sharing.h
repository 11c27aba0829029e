// Who may be on one GPU together, whatever room there is.
#pragma once

namespace gpuslice {

// A cap promises memory, and a neighbour with no cap could take that memory. So a GPU has slices of
// one kind at a time.
constexpr bool may_share(bool one_is_capped, bool other_is_capped) {
  return one_is_capped == other_is_capped;
}

}  // namespace gpuslice
