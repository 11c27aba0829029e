// The records that one agent leaves for the next.
#pragma once

#include <algorithm>

#include "base/files.h"
#include "base/log.h"
#include "base/process.h"
#include "protocol/json.h"

namespace gpuslice {

// Gives `adopt` each record of this boot, in the order of their names, and removes all else in the
// directory. One that cannot be read or adopted is logged and kept: a newer release may know it.
// A shortage throws, since what the record tells of may well be there.
template <typename Record, typename Adopt>
void adopt_records(const std::string& directory, const char* what, const Adopt& adopt) {
  std::vector<std::string> names = list_directory(directory);
  std::sort(names.begin(), names.end());
  for (const std::string& name : names) {
    const std::string path = fmt::format("{}/{}", directory, name);
    try {
      std::optional<Record> record;
      if (name.ends_with(".json")) record = protocol::decode<Record>(read_file(path).value_or(""));
      record && record->boot == boot_id() ? adopt(std::move(*record)) : remove_tree(path);
    } catch (const Error& error) {
      if (error.code() == Code::kSystem) throw;
      log("cannot adopt the {} in {}, so it counts as outside gpuslice: {}", what, path,
          error.what());
    }
  }
}

}  // namespace gpuslice
