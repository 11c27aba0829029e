// The syntax that slurm.conf and gres.conf share.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace gpuslice::slurm {

// One line of KEY=VALUE pairs, of which it has at least one. Keys match in any case.
struct Line {
  std::string place;  // "FILE line N"
  std::vector<std::pair<std::string, std::string>> pairs;

  bool begins_with(std::string_view key) const;
  std::optional<std::string> get(std::string_view key) const;
};

// The lines of a file and of those that it includes. Throws an Error if one cannot be read.
std::vector<Line> read_conf(const std::string& path);

// A line of plugstack.conf.
struct Plugin {
  std::string place;
  bool is_required = false;
  std::string path;
  std::vector<std::string> arguments;
};

// The SPANK plugins in a file and in those that it includes, in the order in which Slurm calls
// them. None if there is no such file.
std::vector<Plugin> read_plugstack(const std::string& path);

// Whether a list with commas in it has that item, in any case.
bool has_item(std::string_view list, std::string_view item);

}  // namespace gpuslice::slurm
