#include "slurm/allocation.h"

#include "base/error.h"
#include "base/text.h"
#include "slurm/scontrol.h"
#include "slurm_conf/hostlist.h"

namespace gpuslice::slurm {
namespace {

std::vector<const GpuStatus*> resolve(const std::string& list,
                                      std::span<const GpuStatus* const> by_id,
                                      std::span<const GpuStatus> present) {
  std::vector<const GpuStatus*> gpus;
  for (const std::string& name : split(list, ',')) {
    const auto id = parse_integer<std::size_t>(name);
    const GpuStatus* gpu = id && *id < by_id.size() ? by_id[*id] : nullptr;
    for (const GpuStatus& one : present) {
      if (lower_case(one.uuid.text) == lower_case(name)) gpu = &one;
    }
    if ((!id && !GpuUuid::has_prefix(name)) || std::ranges::count(gpus, gpu) != 0) {
      throw Error(Code::kInvalid, fmt::format("'{}' is not a list of GPUs", printable(list)));
    }
    if (gpu == nullptr) {
      throw Error(Code::kGpuFault,
                  fmt::format("Slurm's GPU {} matches none of the {} that the driver has",
                              printable(name), present.size()),
                  "run 'gpuslice doctor --slurm'");
    }
    gpus.push_back(gpu);
  }
  return gpus;
}

// "shard:2(IDX:0)", which names no total; or, from Slurm 23.11, "shard:a100:2(0/4,2/4)".
Fraction share_in_shards(const std::string& gres, std::int64_t shards_on_gpu) {
  const std::size_t open = gres.find('(');
  const std::string detail = open != gres.npos ? gres.substr(open) : "";
  Fraction share{parse_count(split(gres.substr(0, open), ':').back()).value_or(0), shards_on_gpu};
  for (const std::string& on_gpu : words(detail, "(,)")) {
    const std::vector<std::string> parts = split(on_gpu, '/');
    if (parts.size() != 2 || parts[0] == "0") continue;
    share = {parse_count(parts[0]).value_or(0), parse_count(parts[1]).value_or(0)};
  }
  return share;
}

// A Prolog's environment is the same for shards as for a whole GPU.
std::optional<std::string> allocated_shards(JobId job, const Node& node, Deadline deadline) {
  if (!node.may_have("shard")) return std::nullopt;
  const std::string gres = allocated_gres(job, node.name(), deadline);
  bool has_whole_gpus = false;
  std::optional<std::string> shards;
  for (const std::string& item : split_outside(gres, '(', ')')) {
    has_whole_gpus = has_whole_gpus || item.starts_with("gpu:");
    if (item.starts_with("shard:")) shards = item;
  }
  if (has_whole_gpus) return std::nullopt;
  if (shards) return shards;
  throw Error(Code::kInvalid,
              fmt::format("Slurm names a GPU for it, but allocates it '{}'", printable(gres)));
}

}  // namespace

Allocation find_allocation(const JobFacts& job, const Node& node,
                           std::span<const GpuStatus> present, Deadline deadline) {
  const std::vector<const GpuStatus*> by_id = node.gpus_by_id(present);
  const std::vector<const GpuStatus*> gpus = resolve(job.gpus, by_id, present);
  Allocation allocation{.gres = fmt::format("gpu:{}", gpus.size())};
  Demand& demand = allocation.demand;
  for (const GpuStatus* gpu : gpus) demand.gpus.push_back(gpu->uuid.text);

  if (const auto& percentage = job.percentage) {
    demand.share = Fraction{parse_count(*percentage).value_or(0), 100};
    // MPS serves one user at a time, so another's job on the same GPU is isolated instead.
    demand.preferred_mode = Mode::kOverlap;
    allocation.gres = fmt::format("mps ({}%)", printable(*percentage));
  } else if (const auto shards = allocated_shards(job.id, node, deadline)) {
    const bool is_listed = std::ranges::count(by_id, gpus.front()) != 0;
    demand.share = share_in_shards(*shards, is_listed ? node.shards_of(*gpus.front(), by_id) : 0);
    demand.mode = Mode::kIsolated;
    allocation.gres =
        fmt::format("shard ({} of {})", demand.share->numerator, demand.share->denominator);
  }
  if (demand.share && gpus.size() > 1) {
    throw Error(Code::kInvalid, "its share is spread over several GPUs, which is not supported",
                "ask for no more than one GPU has, or for whole GPUs");
  }
  if (demand.share && !demand.share->is_valid()) {
    throw Error(Code::kInvalid, fmt::format("{} is not a fraction of one GPU", allocation.gres),
                "an administrator should run 'gpuslice doctor --slurm'");
  }
  return allocation;
}

}  // namespace gpuslice::slurm
