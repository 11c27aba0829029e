#include "slurm_conf/node.h"

#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "slurm_conf/hostlist.h"

namespace gpuslice::slurm {
namespace {

std::string short_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const std::string whole = name.data();
  return whole.substr(0, whole.find('.'));
}

// /dev/nvidiaN has the minor number N. A file by another name is a link to one.
std::optional<int> minor_of(const std::string& file) {
  constexpr std::string_view kStem = "nvidia";
  const std::string name = base_name(file);
  if (name.starts_with(kStem)) {
    if (const auto number = parse_integer<int>(name.substr(kStem.size()))) return number;
  }
  struct stat status {};
  if (stat(file.c_str(), &status) != 0 || !S_ISCHR(status.st_mode)) return std::nullopt;
  return static_cast<int>(minor(status.st_rdev));
}

std::vector<std::string> files_of(const Line& line) {
  return expand_hostlist(line.get("File").value_or(line.get("Files").value_or("")));
}

bool is_file_of(const std::string& file, const GpuStatus& gpu) {
  return !gpu.mig && gpu.minor && minor_of(file) == gpu.minor;
}

// A line with MultipleFiles is one device, which for a MIG instance has its parent's file and two
// of its own.
bool are_files_of(const Line& line, const GpuStatus& gpu) {
  const std::vector<std::string> files = expand_hostlist(line.get("MultipleFiles").value_or(""));
  if (gpu.mig) return !gpu.mig->device_nodes.empty() && gpu.mig->is_among(files);
  return std::ranges::any_of(files, [&](const std::string& file) { return is_file_of(file, gpu); });
}

}  // namespace

std::string find_slurm_conf() {
  if (const auto chosen = variable("SLURM_CONF")) return *chosen;
  for (const char* directory :
       {"/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf"}) {
    std::string path = fmt::format("{}/slurm.conf", directory);
    if (access(path.c_str(), F_OK) == 0) return path;
  }
  throw Error(Code::kNotFound, "there is no /etc/slurm/slurm.conf", "set SLURM_CONF to its path");
}

std::optional<std::int64_t> parse_count(std::string_view text) {
  const std::size_t unit = text.empty() ? text.npos : std::string_view("kKmMgG").find(text.back());
  if (unit != text.npos) text.remove_suffix(1);
  const auto count = parse_integer<std::uint32_t>(text);
  if (!count) return std::nullopt;
  return std::int64_t{*count} << (unit != text.npos ? 10 * (unit / 2 + 1) : 0);
}

Node::Node(const std::string& slurm_conf, const std::optional<std::string>& name)
    : slurm_lines_(read_conf(slurm_conf)),
      name_(name.value_or(short_host_name())),
      host_(short_host_name()),
      gres_conf_(parent_path(absolute_path(slurm_conf)) + "/gres.conf") {
  find_definition(name);
  if (access(gres_conf_.c_str(), F_OK) == 0) gres_lines_ = read_conf(gres_conf_);
  std::erase_if(gres_lines_, [&](const Line& line) {
    const auto nodes = line.get("NodeName");
    return nodes && !hostlist_contains(*nodes, name_);
  });
}

void Node::find_definition(const std::optional<std::string>& name) {
  std::string default_gres;
  for (const Line& line : slurm_lines_) {
    if (!line.begins_with("NodeName")) continue;
    const std::string& list = line.pairs.front().second;
    const std::string gres = line.get("Gres").value_or(default_gres);
    if (lower_case(list) == "default") {
      default_gres = gres;
      continue;
    }
    const std::vector<std::string> names = expand_hostlist(list);
    const std::vector<std::string> hosts = expand_hostlist(line.get("NodeHostname").value_or(list));
    for (std::size_t i = 0; i < names.size(); ++i) {
      const std::string& host = i < hosts.size() ? hosts[i] : names[i];
      const bool is_it = name ? names[i] == *name : host == short_host_name();
      if (!is_it && (name || count_of("gpu") != 0)) continue;
      name_ = names[i];
      host_ = host;
      gres_ = gres;
      if (is_it) return;
    }
  }
}

std::vector<std::string> Node::settings(std::string_view key) const {
  std::vector<std::string> values;
  for (const Line& line : slurm_lines_) {
    if (auto value = line.get(key)) values.push_back(std::move(*value));
  }
  return values;
}

std::optional<std::string> Node::setting(std::string_view key) const {
  const std::vector<std::string> values = settings(key);
  return values.empty() ? std::nullopt : std::optional(values.back());
}

std::optional<Milliseconds> Node::timeout(const std::string& hook) const {
  constexpr int kNone = 65534;  // and above
  const auto seconds = parse_integer<int>(
      setting(hook + "Timeout").value_or(setting("PrologEpilogTimeout").value_or("")));
  if (!seconds || *seconds <= 0 || *seconds >= kNone) return std::nullopt;
  return std::chrono::seconds(*seconds);
}

std::string Node::spool_directory() const {
  std::string path = setting("SlurmdSpoolDir").value_or("/var/spool/slurmd");
  for (const auto& [mark, value] : {std::pair("%n", name_), std::pair("%h", host_)}) {
    if (const std::size_t at = path.find(mark); at != path.npos) path.replace(at, 2, value);
  }
  return path;
}

std::int64_t Node::count_of(std::string_view kind) const {
  std::int64_t total = 0;
  for (const std::string& item : split_outside(gres_, '(', ')')) {
    // Slurm ignores the sockets in "gpu:4(S:0-1)", which is how it prints a node's GPUs.
    const std::vector<std::string> parts = words(item.substr(0, item.find('(')), ":");
    if (parts.empty() || lower_case(parts.front()) != kind) continue;
    total += parse_count(parts.back()).value_or(1);
  }
  return total;
}

bool Node::may_have(std::string_view kind) const {
  return gres_.empty() ? has_item(setting("GresTypes").value_or(""), kind) : count_of(kind) != 0;
}

std::vector<Line> Node::lines_of(std::string_view kind) const {
  std::vector<Line> lines;
  for (const Line& line : gres_lines_) {
    if (lower_case(line.get("Name").value_or("")) == kind) lines.push_back(line);
  }
  return lines;
}

// What a line says for this node by name outweighs what one says for all.
std::string Node::detection() const {
  std::optional<std::string> method;
  for (const Line& line : gres_lines_) {
    const auto value = line.get("AutoDetect");
    if (value && (!method || line.get("NodeName"))) method = value;
  }
  return lower_case(method.value_or("off"));
}

// An ID is a position in gres.conf's list of files, except that what slurmd detects is sorted. With
// NVML's help that is in PCI order, which is NVML's. AutoDetect=nvidia learns only the files.
std::vector<const GpuStatus*> Node::gpus_by_id(std::span<const GpuStatus> present) const {
  std::vector<const GpuStatus*> gpus;
  const auto add = [&](const auto& is_it) {
    const auto found = std::ranges::find_if(present, is_it);
    gpus.push_back(found != present.end() ? &*found : nullptr);
  };
  for (const Line& line : lines_of("gpu")) {
    if (line.get("MultipleFiles"))
      add([&](const GpuStatus& gpu) { return are_files_of(line, gpu); });
    for (const std::string& file : files_of(line))
      add([&](const GpuStatus& gpu) { return is_file_of(file, gpu); });
  }
  if (gpus.empty()) {
    // Told to use fewer than it finds, slurmd takes them in the order of their files.
    for (const GpuStatus& gpu : present) gpus.push_back(&gpu);
    std::ranges::stable_sort(gpus, {}, &GpuStatus::minor);
    if (const std::int64_t wanted = count_of("gpu"); wanted > 0 && wanted < std::ssize(gpus)) {
      gpus.resize(wanted);
    }
  } else if (!detects_gpus()) {
    return gpus;
  }
  // A GPU that has gone since slurmd counted them would shift the others' IDs.
  if (std::ranges::count(gpus, nullptr) != 0 || count_of("gpu") > std::ssize(gpus)) {
    return std::vector<const GpuStatus*>(
        std::clamp<std::int64_t>(count_of("gpu"), std::ssize(gpus), 1024));
  }
  if (detection() == "nvidia") {
    std::ranges::stable_sort(gpus, {}, &GpuStatus::minor);
  } else {
    std::ranges::sort(gpus, {}, &GpuStatus::index);
  }
  return gpus;
}

std::int64_t Node::shards_of(const GpuStatus& gpu, std::span<const GpuStatus* const> gpus) const {
  std::int64_t total = count_of("shard");
  for (const Line& line : lines_of("shard")) {
    const std::int64_t count = parse_count(line.get("Count").value_or("1")).value_or(0);
    const std::vector<std::string> files = files_of(line);
    if (are_files_of(line, gpu)) return count;
    if (files.empty() && line.get("Count") && !line.get("MultipleFiles")) total = count;
    const auto is_ours = [&](const std::string& file) { return is_file_of(file, gpu); };
    if (std::ranges::any_of(files, is_ours)) return count / std::ssize(files);
  }
  // Dealt out evenly, and those that are left over go to the last GPUs.
  const std::int64_t from_end = gpus.end() - std::ranges::find(gpus, &gpu);
  return total / std::ssize(gpus) + (from_end <= total % std::ssize(gpus) ? 1 : 0);
}

}  // namespace gpuslice::slurm
