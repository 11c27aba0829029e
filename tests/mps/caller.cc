// Makes the calls of mps::Daemon that the agent needs and the command line does not offer.
//
//     mps_caller PIPE_DIRECTORY UID MILLISECONDS start|stop|logs|told|threads
//     mps_caller PIPE_DIRECTORY UID MILLISECONDS terminate SERVER CLIENT
#include <atomic>
#include <thread>

#include "base/error.h"
#include "mps/daemon.h"

namespace gpuslice::mps {
namespace {

std::string call_from_threads(const Daemon& daemon, Deadline deadline) {
  std::atomic<int> fresh = 0;
  std::atomic<int> answered = 0;
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      if (daemon.start({}, deadline) == Started::kFresh) ++fresh;
      for (int i = 0; i < 4; ++i)
        answered += daemon.presence(deadline) == Presence::kAnswers ? 1 : 0;
    });
  }
  threads.clear();
  return fmt::format("{} started, {} answered", fresh.load(), answered.load());
}

std::string call(const std::vector<std::string>& words) {
  const auto uid = static_cast<uid_t>(std::stoul(words.at(1)));
  const Daemon daemon({.pipe_directory = words.at(0), .account = Credentials{uid, uid}});
  const Deadline deadline{Milliseconds(std::stoi(words.at(2)))};
  const std::string& verb = words.at(3);
  if (verb == "threads") return call_from_threads(daemon, deadline);
  if (verb == "start") {
    daemon.start({}, deadline);
    return std::to_string(daemon.start_server(deadline).pid);
  }
  if (verb == "stop") {
    constexpr const char* kNames[] = {"was not running", "quit", "killed"};
    return kNames[static_cast<int>(daemon.stop(deadline))];
  }
  if (verb == "told") {
    const LogReport logged = daemon.read_logs();
    return fmt::format("{} {}", logged.told_to_set ? "set" : "",
                       logged.told_to_leave ? "leave" : "");
  }
  if (verb == "logs") {
    daemon.trim_logs();
    return daemon.read_logs().trouble;
  }
  constexpr const char* kNames[] = {"terminated", "not a client", "refused", "hung"};
  return kNames[static_cast<int>(
      daemon.terminate_client(std::stoi(words.at(4)), std::stoi(words.at(5)), deadline))];
}

}  // namespace
}  // namespace gpuslice::mps

int main(int argc, char** argv) {
  try {
    fmt::print("{}", gpuslice::mps::call({argv + 1, argv + argc}));
    return 0;
  } catch (const gpuslice::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return static_cast<int>(error.code());
  }
}
