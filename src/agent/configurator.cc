#include "agent/configurator.h"

#include "base/files.h"
#include "base/log.h"

namespace gpuslice {
namespace {

// Reading the file twice a second costs microseconds, and unlike inotify it sees every kind of
// change: a swapped link at any depth, a bind mount, a network filesystem.
constexpr Milliseconds kLookInterval = 500ms;
// A change counts once it has stood this long, so that a half-written file is not applied.
constexpr Milliseconds kStandingTime = 200ms;

}  // namespace

Configurator::Configurator(Loop& loop, std::optional<std::string> path, Callback on_target)
    : loop_(loop), path_(std::move(path)), on_target_(std::move(on_target)) {
  if (!path_) {
    aim_at({});
    return;
  }
  loaded_text_ = seen_text_ = read_file(*path_);
  aim_at(load_config(*path_));
  look_again(kLookInterval);
}

void Configurator::aim_at(Config config) {
  for (const std::string& warning : config.warnings) log("warning: {}", warning);
  target_ = std::move(config);
  target_fingerprint_ = fingerprint(settings_of(target_));
}

void Configurator::look_again(Milliseconds delay) {
  timer_ = loop_.after(delay, [this] {
    look_again(kLookInterval);
    const auto before = std::exchange(seen_text_, read_file(*path_));
    if (seen_text_ != before) return look_again(kStandingTime);
    if (seen_text_ != loaded_text_) reload();
  });
}

void Configurator::reload() {
  if (!path_) return;
  const std::string before = target_fingerprint_;
  auto text = read_file(*path_);
  try {
    aim_at(load_config(*path_));
    rejected_.reset();
  } catch (const Error& error) {
    if (error.code() == Code::kSystem) throw;  // It is not the file's fault, so look again.
    rejected_ = error.what();
    log("keeping the configuration as it was: {}", error.what());
  }
  loaded_text_ = std::move(text);
  if (target_fingerprint_ == before) return;
  log("applying configuration {}", target_fingerprint_);
  on_target_();
}

void Configurator::mark_applied() {
  in_force_ = target_;
  fingerprint_ = target_fingerprint_;
  log("configuration {} is in force", fingerprint_);
}

protocol::Configuration Configurator::describe(std::vector<std::string> pending) const {
  return {.fingerprint = fingerprint_,
          .settings = in_force_ ? settings_of(*in_force_) : Settings(),
          .pending = std::move(pending),
          .rejected = rejected_,
          .changing = !is_applied(),
          .features = {protocol::kFeatures.begin(), protocol::kFeatures.end()}};
}

}  // namespace gpuslice
