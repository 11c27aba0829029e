#include "slurm/leases.h"

#include <fcntl.h>
#include <sys/file.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "protocol/json.h"

namespace gpuslice::slurm {
namespace {

constexpr std::string_view kKeyPrefix = "slurm-";

// Held for writing from finding that a job has no step until its lease is gone, so that a step
// which starts meanwhile does not take a slice that is about to close. Only root can write, so a
// user's lock can delay nothing but the reclaiming.
Fd lock_note(const std::string& path, short type, Milliseconds timeout) {
  Fd note(open(path.c_str(), (type == F_WRLCK ? O_RDWR : O_RDONLY) | O_CLOEXEC));
  struct flock whole_file {};
  whole_file.l_type = type;
  Deadline(timeout).ask_until(
      [&] { return !note || fcntl(note.get(), F_OFD_SETLK, &whole_file) == 0; });
  return note;
}

template <typename Message, typename Document>
std::optional<Message> read_note(const std::string& path) {
  const auto text = read_file(path);
  if (!text && errno != ENOENT) throw_errno("read", path);
  if (!text) return std::nullopt;
  const Document document = protocol::decode<Document>(*text);
  if (const auto* message = std::get_if<Message>(&document)) return *message;
  throw Error(Code::kInvalid, path + " is damaged");
}

// While it is held, no other hook writes a note in that directory.
Fd lock_notes(const std::string& directory) {
  make_directory(directory, 0755);
  Fd lock = open_file(directory + "/.lock", O_RDWR | O_CREAT);
  Deadline(5s).ask_until([&] { return flock(lock.get(), LOCK_EX | LOCK_NB) == 0; });
  return lock;
}

void write_note(const std::string& path, const std::string& text) {
  // A job's Prolog can run twice at once, and without the lock both would write one draft file.
  const Fd lock = lock_notes(parent_path(path));
  replace_file(path, text, 0644);
}

bool fit_together(const Demand& one, const Demand& other) {
  const auto part = [](const Demand& demand) {
    return std::max<std::int64_t>(1, demand.share.value_or(Fraction{}).of(kWholeGpu));
  };
  return part(one) + part(other) <= kWholeGpu ||
         std::ranges::find_first_of(one.gpus, other.gpus) == one.gpus.end();
}

}  // namespace

std::string lease_key(JobId job) { return fmt::format("{}{}", kKeyPrefix, job); }

std::optional<JobId> job_of_lease(const std::string& key) {
  if (!key.starts_with(kKeyPrefix)) return std::nullopt;
  return parse_integer<JobId>(key.substr(kKeyPrefix.size()));
}

std::string Leases::grant_path(JobId job) const {
  return client_.state().standing_lease(lease_key(job));
}

std::string Leases::refusal_path(JobId job) const {
  return fmt::format("{}/slurm-refusals/{}", client_.state().path(), job);
}

std::optional<Request> Leases::decision(JobId job) const {
  if (const auto refusal = read_note<protocol::Failure, protocol::Reply>(refusal_path(job))) {
    throw refusal->error();
  }
  const auto grant = read_note<protocol::Acquire, protocol::Call>(grant_path(job));
  return grant ? std::optional(grant->request) : std::nullopt;
}

Slice Leases::attach(JobId job, const Request& request) const {
  lock_note(grant_path(job), F_RDLCK, timeout_);
  // Only from inside the job can the agent tell which cgroup is the job's, for the driver's cap.
  const auto join = [&] {
    return when_available(Deadline(timeout_), [&] {
      return client_.lookup_by({.key = request.key, .as_member = true});
    });
  };
  if (auto held = join()) return *std::move(held);
  const Slice granted = acquire(request);
  return join().value_or(granted);
}

Status Leases::status() const {
  return when_available(Deadline(timeout_), [&] { return client_.status(); });
}

void Leases::note_grant(JobId job, const Request& request) const {
  const std::string text = protocol::encode(protocol::Call(protocol::Acquire{request}));
  unlink(refusal_path(job).c_str());
  if (read_file(grant_path(job)) == text) return;
  // A requeued job keeps its ID but may get another GPU, so a lease of its earlier run has to go.
  release(job);
  write_note(grant_path(job), text);
}

void Leases::note_refusal(JobId job, const Error& why) const {
  write_note(refusal_path(job), protocol::encode(protocol::Reply(protocol::Failure::from(why))));
  unlink(grant_path(job).c_str());
}

void Leases::forget(JobId job) const {
  unlink(grant_path(job).c_str());
  unlink(refusal_path(job).c_str());
}

void Leases::forget_displaced(const Request& newcomer, const Node& node) const {
  const std::string directory = client_.state().standing_leases();
  // A requeued job may be getting a new note, which must not be removed in place of its old one.
  const Fd lock = lock_notes(directory);
  for (const std::string& key : list_directory(directory)) {
    const auto job = job_of_lease(key);
    if (!job || key == newcomer.key) continue;
    const auto note = read_note<protocol::Acquire, protocol::Call>(grant_path(*job));
    if (!note || fit_together(note->request.demand, newcomer.demand) ||
        activity_of(*job, node.spool_directory(), node.name()) != Activity::kNone) {
      continue;
    }
    log("job {} must have ended, since Slurm has given its room to another", *job);
    forget(*job);
  }
}

Slice Leases::acquire(const Request& request) const {
  return when_available(Deadline(timeout_), [&] { return client_.acquire(request); });
}

void Leases::release(JobId job) const {
  const auto notes =
      when_available(Deadline(timeout_), [&] { return client_.release(lease_key(job)); });
  for (const std::string& note : notes) log("{}", note);
}

void Leases::reclaim(const Status& status, const Node& node, Milliseconds grace) const {
  const Timestamp granted_before =
      std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch() - grace)
          .count();
  for (const SliceStatus& slice : status.slices) {
    const auto job = job_of_lease(slice.lease.value_or(""));
    const auto is_idle = [&] {
      return activity_of(*job, node.spool_directory(), node.name()) == Activity::kNone;
    };
    if (!job || slice.state == SliceState::kEnding || !is_idle()) continue;
    const Fd note = lock_note(grant_path(*job), F_WRLCK, 200ms);
    if ((note && slice.started > granted_before) || !is_idle()) continue;
    log("job {} has no step here, so its slice is reclaimed", *job);
    release(*job);
  }
}

std::vector<SliceStatus> Leases::leftovers(const std::vector<std::string>& gpus) const {
  std::vector<SliceStatus> slices = status().slices;
  std::erase_if(slices, [&](const SliceStatus& slice) {
    const auto job = job_of_lease(slice.lease.value_or(""));
    if (!job || slice.state == SliceState::kRunning || slice.pids.empty() ||
        std::ranges::count(gpus, slice.gpus.front().uuid.text) == 0) {
      return true;
    }
    // The labels tell one run of a requeued job from the next.
    const auto note = read_note<protocol::Acquire, protocol::Call>(grant_path(*job));
    return note && note->request.labels == slice.labels;
  });
  return slices;
}

void Leases::stop_leftovers(const std::vector<std::string>& gpus) const {
  const Deadline deadline(timeout_);
  for (const SliceStatus& slice : leftovers(gpus)) {
    log("{}: its job has ended, so the processes that it left on the GPU are stopped", slice.name);
    try {
      client_.stop(slice.name, deadline);
    } catch (const Error& error) {
      log("{}: not stopped yet: {}", slice.name, error.cause());
    }
  }
}

}  // namespace gpuslice::slurm
