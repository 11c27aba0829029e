// The part of the file that is the configuration of NVIDIA's Kubernetes device plugin.
#pragma once

#include <string>
#include <vector>

#include "config/config.h"
#include "config/field.h"

namespace gpuslice::nvidia_plugin {

// The paths of its keys, for Field::allow.
std::vector<std::string> keys();

// Sets config.sharing and flags.plugin, and warns of each setting that has no effect and is not in
// `supported`. gpuslice's own settings must have been read already.
void read(const Field& root, const std::vector<std::string>& supported, Config& config);

void show(const Config& config, Settings& settings);
void recall(const Settings& settings, Config& config);

}  // namespace gpuslice::nvidia_plugin
