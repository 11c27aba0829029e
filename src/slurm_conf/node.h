// What Slurm's configuration says of one node. Failures throw an Error that names the file.
#pragma once

#include <cstdint>
#include <span>

#include "base/deadline.h"
#include "protocol/status.h"
#include "slurm_conf/conf.h"

namespace gpuslice::slurm {

// SLURM_CONF, or else the first of the usual places that has a slurm.conf.
std::string find_slurm_conf();

// A count as Slurm writes it: "8" or "1K".
std::optional<std::int64_t> parse_count(std::string_view text);

class Node {
 public:
  // Reads the slurm.conf and the gres.conf beside it. With no `name` it is the node with this
  // host's name or, failing that, the first that has GPUs.
  Node(const std::string& slurm_conf, const std::optional<std::string>& name);

  const std::string& name() const { return name_; }
  const std::string& gres_conf() const { return gres_conf_; }

  // A setting of the whole cluster: its last value, or each one.
  std::optional<std::string> setting(std::string_view key) const;
  std::vector<std::string> settings(std::string_view key) const;
  // How long Slurm lets the "Prolog" or "Epilog" run.
  std::optional<Milliseconds> timeout(const std::string& hook) const;
  std::string spool_directory() const;

  // The node's Gres= in slurm.conf, and how many it has there of "gpu", "mps" or "shard".
  const std::string& gres() const { return gres_; }
  std::int64_t count_of(std::string_view kind) const;
  // A dynamic node is not in slurm.conf, so it may have any kind that the cluster has.
  bool may_have(std::string_view kind) const;
  bool shares_gpus() const { return may_have("mps") || may_have("shard"); }
  // The lines of gres.conf that give the node some of those.
  std::vector<Line> lines_of(std::string_view kind) const;
  bool detects_gpus() const { return detection() != "off"; }

  // The GPUs by Slurm's IDs, chosen from `present`, which is in NVML's order. One that the driver
  // does not have is null.
  std::vector<const GpuStatus*> gpus_by_id(std::span<const GpuStatus> present) const;
  // Into how many shards `gpu` is cut, which is an element of `gpus`.
  std::int64_t shards_of(const GpuStatus& gpu, std::span<const GpuStatus* const> gpus) const;

 private:
  std::string detection() const;  // AutoDetect=, in lower case
  void find_definition(const std::optional<std::string>& name);

  std::vector<Line> slurm_lines_;
  std::vector<Line> gres_lines_;  // those that apply here
  std::string name_;
  std::string host_;
  std::string gres_;
  std::string gres_conf_;
};

}  // namespace gpuslice::slurm
