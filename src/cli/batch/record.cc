#include "cli/batch/record.h"

#include <sys/file.h>

#include <set>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice::cli {
namespace {

// Each run begins with this line and its version, and what stands above that no longer counts.
constexpr std::string_view kRunHeading = "gpuslice-batch";
constexpr std::string_view kRecordVersion = "1";

std::uint64_t hash_of(const std::string& command) {
  return XXH3_64bits(command.data(), command.size());
}

}  // namespace

BatchRecord::Past BatchRecord::read(const std::string& log_directory) {
  const std::string path = log_directory + kFile;
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return {};
  const std::optional<std::string> text = file ? read_file(path, SIZE_MAX) : std::nullopt;
  if (!text) throw_errno("read", path);
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw Error(Code::kExists,
                fmt::format("the batch that logs in {} is still running", log_directory),
                "let it end first, or interrupt it");
  }
  Past past;
  std::vector<std::string> lines = split(*text, '\n');
  lines.pop_back();  // It is empty, or was cut short.
  for (const std::string& line : lines) {
    const std::vector<std::string> fields = split(line, ' ');
    if (fields.size() < 2) continue;
    const std::string& event = fields[0];
    if (event == kRunHeading && fields[1] != kRecordVersion) {
      throw Error(Code::kInvalid, path + " is of a later release of gpuslice",
                  "resume with that release");
    }
    if (event == kRunHeading) past.clear();
    if (event == "started")
      past[fields[1]] = {.slice = join({fields.begin() + 2, fields.end()}, " ")};
    if (event == "succeeded") past[fields[1]] = {.has_succeeded = true};
    if (event == "failed") past.erase(fields[1]);
  }
  return past;
}

bool BatchRecord::mentions_any(const std::string& log_directory, std::span<const BatchLine> lines) {
  std::set<std::string> hashes;
  for (const BatchLine& line : lines) hashes.insert(fmt::format("{:016x}", hash_of(line.command)));
  return std::ranges::any_of(words(read_file(log_directory + kFile, SIZE_MAX).value_or(""), " .\n"),
                             [&](const std::string& word) { return hashes.contains(word); });
}

BatchRecord::BatchRecord(const std::string& log_directory, Past past)
    : path_(log_directory + kFile),
      past_(std::move(past)),
      file_(open_file(path_, O_RDWR | O_CREAT | O_APPEND, 0666)),
      unwritten_(fmt::format("\n{} {}\n", kRunHeading, kRecordVersion)) {
  flock(file_.get(), LOCK_SH);
  for (const auto& [key, earlier] : past_) {
    unwritten_ += earlier.has_succeeded ? fmt::format("succeeded {}\n", key)
                                        : fmt::format("started {} {}\n", key, earlier.slice);
  }
}

BatchRecord::~BatchRecord() {
  if (lseek(file_.get(), 0, SEEK_END) == 0) unlink(path_.c_str());
}

BatchRecord::Key BatchRecord::key_for(const std::string& command) {
  const std::uint64_t hash = hash_of(command);
  return fmt::format("{:016x}.{}", hash, ++times_seen_[hash]);
}

std::optional<BatchRecord::Earlier> BatchRecord::earlier(const Key& key) const {
  const auto found = past_.find(key);
  return found != past_.end() ? std::optional(found->second) : std::nullopt;
}

void BatchRecord::note_start(const Key& key, const std::string& slice) {
  write(fmt::format("started {} {}\n", key, slice));
}

void BatchRecord::note_end(const Key& key, bool has_succeeded) {
  write(fmt::format("{} {}\n", has_succeeded ? "succeeded" : "failed", key));
}

void BatchRecord::write(const std::string& line) {
  unwritten_ += line;
  ssize_t count = 0;
  while (!unwritten_.empty() &&
         (count = ::write(file_.get(), unwritten_.data(), unwritten_.size())) > 0) {
    unwritten_.erase(0, count);
  }
  problem_ =
      unwritten_.empty() ? "" : fmt::format("cannot write to {}: {}", path_, describe_errno(errno));
}

}  // namespace gpuslice::cli
