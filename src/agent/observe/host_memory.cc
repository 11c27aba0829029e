#include "agent/observe/host_memory.h"

#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice {
namespace {

// A version of the memory controller.
struct MemoryController {
  const char* mount;
  std::vector<const char*> limits;
  const char* usage;
  const char* stat_prefix;  // of the figures that include the cgroups below
};

// The number that follows `key`, in a file such as /proc/meminfo.
std::optional<Bytes> figure_in(const std::string& text, const std::string& key) {
  const std::vector<std::string> all = words(text);
  const auto found = std::ranges::find(all, key);
  return all.end() - found > 1 ? parse_integer<Bytes>(found[1]) : std::nullopt;
}

// Nothing if it has no limit, which version 2 spells "max".
std::optional<Bytes> room_in_cgroup(const std::string& directory, const MemoryController& files) {
  const auto text_of = [&](const char* name) {
    return read_file(fmt::format("{}/{}", directory, name)).value_or("");
  };
  std::optional<Bytes> least;
  for (const char* name : files.limits) {
    if (const auto limit = parse_integer<Bytes>(trim(text_of(name)))) {
      least = std::min(*limit, least.value_or(*limit));
    }
  }
  if (!least) return std::nullopt;
  const std::string stat = text_of("memory.stat");
  Bytes used = parse_integer<Bytes>(trim(text_of(files.usage))).value_or(0);
  for (const char* pages : {"active_file", "inactive_file"}) {
    used -= figure_in(stat, fmt::format("{}{}", files.stat_prefix, pages)).value_or(0);
  }
  return *least - std::max<Bytes>(used, 0);
}

}  // namespace

HostRoom host_room_for(const std::vector<Process>& processes, const std::string& root) {
  const auto available = figure_in(read_file(root + "/proc/meminfo").value_or(""), "MemAvailable:");
  if (!available) throw Error(Code::kSystem, "/proc/meminfo does not say how much memory is free");
  HostRoom room{*available * 1024, "the host"};

  std::set<std::string> memberships;  // "ID:CONTROLLERS:PATH"
  for (const Process& process : processes) {
    const auto text = read_file(fmt::format("{}/proc/{}/cgroup", root, process.pid));
    for (std::string& line : words(text.value_or(""), "\n")) memberships.insert(std::move(line));
  }
  const MemoryController first{
      "/memory", {"memory.limit_in_bytes"}, "memory.usage_in_bytes", "total_"};
  const MemoryController second{"", {"memory.max", "memory.high"}, "memory.current", ""};
  for (const std::string& line : memberships) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const bool is_second = fields[1].empty();
    if (!is_second && std::ranges::count(split(fields[1], ','), "memory") == 0) continue;
    const MemoryController& files = is_second ? second : first;
    // A container has its own cgroup mounted as the root, so the walk finds that one last.
    std::string path = line.substr(fields[0].size() + fields[1].size() + 2);
    for (bool is_root = false; !is_root; path = parent_path(path)) {
      is_root = path.size() <= 1;
      const auto free =
          room_in_cgroup(fmt::format("{}/sys/fs/cgroup{}{}", root, files.mount, path), files);
      if (free && *free < room.free)
        room = {std::max<Bytes>(*free, 0), "its cgroup " + printable(path)};
    }
  }
  return room;
}

}  // namespace gpuslice
