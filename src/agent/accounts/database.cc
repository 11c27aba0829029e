#include "agent/accounts/database.h"

#include <sqlite3.h>

#include <cmath>
#include <memory>
#include <unordered_map>

#include "base/files.h"
#include "base/log.h"

namespace gpuslice::accounts {
namespace {

constexpr int kSchemaVersion = 1;
constexpr std::string_view kDamagedSuffix = ".damaged-";

// A job has a row for each of its GPUs. The rows lie in the order in which they end, so that a
// report reads one stretch of the file, and retention removes one.
constexpr const char* kSchema = R"(
  CREATE TABLE jobs (
    ended REAL NOT NULL,
    id INTEGER NOT NULL,
    name TEXT NOT NULL,
    position INTEGER NOT NULL,
    started REAL NOT NULL,
    user TEXT NOT NULL,
    gpu INTEGER NOT NULL,
    uuid TEXT NOT NULL,
    gpu_seconds REAL NOT NULL,
    used_gpu_seconds REAL NOT NULL,
    busy_seconds REAL,
    memory_limit INTEGER NOT NULL,
    memory_peak INTEGER NOT NULL,
    refusals INTEGER NOT NULL,
    exit_status INTEGER,
    state TEXT NOT NULL,
    uid INTEGER,
    program TEXT NOT NULL,
    family TEXT NOT NULL,
    PRIMARY KEY (ended, id, name, position),
    UNIQUE (id, name, position)
  ) WITHOUT ROWID;
  PRAGMA user_version = 1;
)";

struct Damaged : Error {
  using Error::Error;
};

class Database {
 public:
  explicit Database(const std::string& path) : path_(path) {
    open_file(path, O_RDWR | O_CREAT | O_NOFOLLOW);  // for its mode
    sqlite3* handle = nullptr;
    const int result = sqlite3_open_v2(path.c_str(), &handle,
                                       SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, nullptr);
    handle_.reset(handle);
    check(result);
    sqlite3_busy_timeout(handle, 2000);  // for an administrator's own query
    execute("PRAGMA synchronous = NORMAL");
  }

  sqlite3* handle() const { return handle_.get(); }
  void execute(const char* sql) const {
    check(sqlite3_exec(handle(), sql, nullptr, nullptr, nullptr));
  }

  int check(int result) const {
    if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return result;
    const std::string cause = fmt::format("cannot use {}: {}", path_, sqlite3_errmsg(handle()));
    if (result == SQLITE_CORRUPT || result == SQLITE_NOTADB) throw Damaged(Code::kSystem, cause);
    throw Error(Code::kSystem, cause);
  }

 private:
  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_{nullptr, sqlite3_close};
};

class Statement {
 public:
  Statement(const Database& database, const char* sql) : database_(database) {
    sqlite3_stmt* handle = nullptr;
    database.check(sqlite3_prepare_v2(database.handle(), sql, -1, &handle, nullptr));
    handle_.reset(handle);
  }

  template <typename... Values>
  Statement& with(const Values&... values) {
    sqlite3_reset(handle_.get());
    int index = 0;
    (database_.check(bind(++index, values)), ...);
    return *this;
  }
  bool step() { return database_.check(sqlite3_step(handle_.get())) == SQLITE_ROW; }

  bool has(int column) const { return sqlite3_column_type(handle_.get(), column) != SQLITE_NULL; }
  std::int64_t integer(int column) const { return sqlite3_column_int64(handle_.get(), column); }
  double real(int column) const { return sqlite3_column_double(handle_.get(), column); }
  std::string_view text(int column) const {
    const auto* bytes = static_cast<const char*>(sqlite3_column_blob(handle_.get(), column));
    return {bytes, static_cast<std::size_t>(sqlite3_column_bytes(handle_.get(), column))};
  }

 private:
  int bind(int index, double value) { return sqlite3_bind_double(handle_.get(), index, value); }
  int bind(int index, std::integral auto value) {
    return sqlite3_bind_int64(handle_.get(), index, static_cast<std::int64_t>(value));
  }
  int bind(int index, std::string_view value) {
    return sqlite3_bind_text(handle_.get(), index, value.data(), static_cast<int>(value.size()),
                             SQLITE_TRANSIENT);
  }
  template <typename Value>
  int bind(int index, const std::optional<Value>& value) {
    return value ? bind(index, *value) : sqlite3_bind_null(handle_.get(), index);
  }

  const Database& database_;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> handle_{nullptr, sqlite3_finalize};
};

// False for a new file. One that was restored from a dump has the table, but no version.
bool has_schema(const Database& database) {
  Statement version(database, "PRAGMA user_version");
  version.step();
  if (version.integer(0) <= kSchemaVersion) {
    return Statement(database, "SELECT 1 FROM sqlite_master WHERE name = 'jobs'").step();
  }
  throw Error(Code::kInvalid, "the history was written by a later release of gpuslice",
              "upgrade, or move history.db away");
}

// Gives what `work` does with the database, or if that is damaged, with a new one.
template <typename Work>
auto with_database(const std::string& path, const Work& work) {
  try {
    return work(Database(path));
  } catch (const Damaged& damage) {
    const std::string place = fmt::format(
        "{}{}{}", path, kDamagedSuffix, std::chrono::system_clock::now().time_since_epoch() / 1ms);
    if (rename(path.c_str(), place.c_str()) != 0) throw_errno("set aside", path);
    rename((path + "-journal").c_str(), (place + "-journal").c_str());
    log("{}; it is now {}, and a new one is begun", damage.what(), place);
  }
  return work(Database(path));
}

std::vector<std::string> notes_on_damage(const std::string& path) {
  std::vector<std::string> notes;
  for (const std::string& name : list_directory(parent_path(path))) {
    if (!name.starts_with(base_name(path) + std::string(kDamagedSuffix)) ||
        name.ends_with("-journal"))
      continue;
    notes.push_back(fmt::format("the jobs in {}/{} are not counted, since that file was damaged",
                                parent_path(path), name));
  }
  return notes;
}

void add_to(UsageRow& total, const UsageRow& part) {
  total.jobs += part.jobs;
  total.failed += part.failed;
  total.out_of_memory += part.out_of_memory;
  total.gpu_seconds += part.gpu_seconds;
  total.used_gpu_seconds += part.used_gpu_seconds;
  if (part.busy_seconds) total.busy_seconds = total.busy_seconds.value_or(0) + *part.busy_seconds;
  total.memory_peak = std::max(total.memory_peak, part.memory_peak);
}

// GROUP BY would sort every row, which takes several times as long as reading it.
std::vector<UsageRow> add_up(const Database& database, const protocol::AskUsage& question) {
  if (!has_schema(database)) return {};
  enum Column {
    kEnded,
    kName,
    kPosition,
    kStarted,
    kUser,
    kGpu,
    kUuid,
    kGranted,
    kUsed,
    kBusy,
    kPeak,
    kRefusals,
    kExitStatus,
    kId
  };
  Statement job(
      database,
      "SELECT ended, family, position, started, user, gpu, uuid, gpu_seconds, used_gpu_seconds, "
      "busy_seconds, memory_peak, refusals, exit_status, id FROM jobs WHERE ended >= ?");
  const bool by_gpu = question.by == "gpu";
  const bool by_name = question.by == "name";
  std::vector<UsageRow> rows;
  std::unordered_map<std::string, std::size_t> places;
  std::string key;
  bool was_refused = false;  // on one of this job's GPUs so far; its rows follow each other
  for (job.with(question.since); job.step();) {
    key = job.text(by_gpu ? kUuid : kUser);
    if (by_name) key.append(1, '\0').append(job.text(kName));
    const auto [place, is_new] = places.try_emplace(key, rows.size());
    if (is_new) {
      UsageRow& fresh = rows.emplace_back();
      if (by_gpu) fresh.uuid = GpuUuid{key};
      if (!by_gpu) fresh.user = job.text(kUser);
      if (by_name) fresh.name = job.text(kName);
    }
    UsageRow& row = rows[place->second];
    if (by_gpu) row.gpu = static_cast<int>(job.integer(kGpu));  // the latest

    const double started = job.real(kStarted);
    const double part = started >= question.since
                            ? 1
                            : (job.real(kEnded) - question.since) / (job.real(kEnded) - started);
    const bool is_first = by_gpu || job.integer(kPosition) == 0;
    const bool has_failed = job.integer(kExitStatus) != 0;
    const bool is_refused = has_failed && job.integer(kRefusals) > 0;
    was_refused = was_refused && !is_first;
    add_to(row,
           {.jobs = is_first && job.integer(kId) >= 0,  // Kept room is no job.

            .failed = is_first && has_failed,
            .out_of_memory = is_refused && !was_refused,
            .gpu_seconds = part * job.real(kGranted),
            .used_gpu_seconds = part * job.real(kUsed),
            .busy_seconds = job.has(kBusy) ? std::optional(part * job.real(kBusy)) : std::nullopt,
            .memory_peak = job.integer(kPeak)});
    was_refused = was_refused || is_refused;
  }
  return rows;
}

}  // namespace

void validate(const protocol::AskUsage& question) {
  if (question.by == "user" || question.by == "gpu" || question.by == "name") return;
  throw Error(Code::kInvalid, fmt::format("usage is not summed by '{}'", question.by),
              "use user, gpu or name");
}

void store(const std::string& path, std::span<const SliceStatus> jobs, Timestamp oldest) {
  with_database(path, [&](const Database& database) {
    database.execute("BEGIN IMMEDIATE");
    if (!has_schema(database)) database.execute(kSchema);
    Statement insert(database, "REPLACE INTO jobs VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)");
    for (const SliceStatus& job : jobs) {
      for (std::size_t position = 0; position < job.gpus.size(); ++position) {
        const GrantStatus& gpu = job.gpus[position];
        insert
            .with(job.ended, job.id, job.name, position, job.started, job.user, gpu.index.gpu,
                  gpu.uuid.text, gpu.gpu_seconds, gpu.used_gpu_seconds, gpu.busy_seconds,
                  gpu.memory_limit, gpu.memory_peak, gpu.refusals, job.exit_status,
                  name_of(job.state), job.uid, without_arguments(job.command),
                  job.family.value_or(job.name))
            .step();
      }
    }
    Statement(database, "DELETE FROM jobs WHERE ended < ?").with(oldest).step();
    database.execute("COMMIT");
  });
}

UsageReport sum(const std::string& path, const protocol::AskUsage& question) {
  std::vector<UsageRow> rows =
      with_database(path, [&](const Database& database) { return add_up(database, question); });
  UsageReport report{.since = question.since, .notes = notes_on_damage(path)};
  const auto listed = rows.begin() + static_cast<std::ptrdiff_t>(std::min(rows.size(), kMostRows));
  std::partial_sort(rows.begin(), listed, rows.end(), [](const UsageRow& a, const UsageRow& b) {
    return std::tie(b.gpu_seconds, a.user, a.name, a.gpu) <
           std::tie(a.gpu_seconds, b.user, b.name, b.gpu);
  });
  report.rows.assign(rows.begin(), listed);
  if (listed != rows.end()) {
    UsageRow& rest = report.rows.emplace_back();
    std::for_each(listed, rows.end(), [&](const UsageRow& row) { add_to(rest, row); });
    report.notes.push_back(
        fmt::format("the last row is the sum of {} smaller ones", rows.end() - listed));
  }
  for (UsageRow& row : report.rows) {
    for (double* seconds : {&row.gpu_seconds, &row.used_gpu_seconds,
                            row.busy_seconds ? &*row.busy_seconds : nullptr}) {
      if (seconds != nullptr) *seconds = std::round(*seconds * 1e3) / 1e3;
    }
  }
  return report;
}

}  // namespace gpuslice::accounts
