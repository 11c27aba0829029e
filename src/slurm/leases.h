// The leases that the agent holds for Slurm's jobs, and the notes that Prolog leaves about them.
//
// Nothing on a node tells a job that is between steps from one that ended with no Epilog. So Prolog
// leaves each lease standing (see StateDirectory::standing_lease): it can be taken from any job
// that has no step, and a job that turns out to be alive gets it back in its next TaskProlog.
#pragma once

#include "client/client.h"
#include "slurm/steps.h"
#include "slurm_conf/node.h"

namespace gpuslice::slurm {

// "slurm-12": the key of the job's lease, and the name of its slice.
std::string lease_key(JobId job);
std::optional<JobId> job_of_lease(const std::string& key);

class Leases {
 public:
  // Each call waits up to `timeout` for an agent that is restarting or busy, and for room.
  Leases(const StateDirectory& state, Milliseconds timeout)
      : client_(state, StartAgent::kNever), timeout_(timeout) {}

  // For anybody. What Prolog decided, if it has run and no Epilog has; a refusal is thrown.
  std::optional<Request> decision(JobId job) const;
  // For the job's user: its slice, which is granted again if it has been taken.
  Slice attach(JobId job, const Request& request) const;

  // The rest are for root.
  Status status() const;
  void note_grant(JobId job, const Request& request) const;
  void note_refusal(JobId job, const Error& why) const;
  void forget(JobId job) const;
  // Forgets the jobs that Slurm could not have beside `newcomer`, which proves that they are over.
  void forget_displaced(const Request& newcomer, const Node& node) const;
  Slice acquire(const Request& request) const;
  void release(JobId job) const;
  // Releases the leases in `status` of jobs with no step, except those granted in the last `grace`.
  void reclaim(const Status& status, const Node& node, Milliseconds grace) const;
  // The slices on those GPUs whose jobs are known to be over, but have left processes there.
  std::vector<SliceStatus> leftovers(const std::vector<std::string>& gpus) const;
  void stop_leftovers(const std::vector<std::string>& gpus) const;

 private:
  std::string grant_path(JobId job) const;
  std::string refusal_path(JobId job) const;

  Client client_;
  Milliseconds timeout_;
};

}  // namespace gpuslice::slurm
