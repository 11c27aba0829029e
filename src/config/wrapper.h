// People keep the file inside a ConfigMap, or in the values of a Helm chart.
#pragma once

#include <optional>

#include "config/field.h"

namespace gpuslice {

// The field that holds the file, if `root` is such a wrapper. Of several files it is the default,
// chosen as NVIDIA's plugin does for a node with no label. Throws if there is none.
std::optional<Field> wrapped_file(const Field& root);

}  // namespace gpuslice
