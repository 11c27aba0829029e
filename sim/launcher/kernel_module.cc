#include "launcher/kernel_module.h"

#include <fcntl.h>
#include <linux/nsfs.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iterator>
#include <sstream>
#include <system_error>
#include <vector>

namespace sim {
namespace {

Fd open_pid_namespace(const std::string& process) {
  return Fd(open(("/proc/" + process + "/ns/pid").c_str(), O_RDONLY | O_CLOEXEC));
}

uint64_t inode_of(const Fd& file) {
  struct stat status {};
  return file && fstat(file.get(), &status) == 0 ? status.st_ino : 0;
}

// Outermost first.
std::vector<pid_t> pids_of(const std::string& process) {
  constexpr std::string_view kLabel = "NSpid:";
  std::ifstream status("/proc/" + process + "/status");
  for (std::string line; std::getline(status, line);) {
    if (!line.starts_with(kLabel)) continue;
    std::istringstream numbers(line.substr(kLabel.size()));
    return {std::istream_iterator<pid_t>(numbers), {}};
  }
  return {};
}

void find_inner_pids(Account& account, uint64_t outermost) {
  const std::string process = std::to_string(account.pid);
  Fd level = open_pid_namespace(process);
  if (inode_of(level) == outermost) return;
  std::vector<pid_t> pids = pids_of(process);
  for (Account::InnerPid& inner : account.inner_pids) {
    if (!level || pids.empty() || inode_of(level) == outermost) return;
    inner = {inode_of(level), pids.back()};
    pids.pop_back();
    level = Fd(ioctl(level.get(), NS_GET_PARENT));
  }
}

}  // namespace

KernelModule::KernelModule(Machine& machine, const std::string& socket_path)
    : machine_(machine), poller_(epoll_create1(EPOLL_CLOEXEC)) {
  machine_.pid_namespace = inode_of(open_pid_namespace("self"));
  listener_ = listen_on(socket_path, 0666);
  if (!listener_) throw std::system_error(errno, std::generic_category(), socket_path);
  watch(listener_.get());
}

void KernelModule::watch(int descriptor) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor}};
  epoll_ctl(poller_.get(), EPOLL_CTL_ADD, descriptor, &event);
}

void KernelModule::serve_until(int descriptor) {
  watch(descriptor);
  std::vector<epoll_event> events;
  for (bool readable = false; !readable;) {
    const Nanos wait = reclaim_at_.empty() ? 0 : reclaim_at_.begin()->first - now();
    const Nanos timeout = reclaim_at_.empty() ? -1 : std::max<Nanos>(0, wait / kMillisecond + 1);
    events.resize(members_.size() + 2);
    const int count = epoll_wait(poller_.get(), events.data(), static_cast<int>(events.size()),
                                 static_cast<int>(timeout));
    events.resize(std::max(count, 0));

    // Deaths come first, which is what lets any answer mean "all deaths so far are known".
    for (const epoll_event& event : events) {
      const auto member = members_.find(event.data.fd);
      if ((event.events & EPOLLHUP) == 0 || member == members_.end()) continue;
      if (member->second.id != 0) bury(machine_.account(member->second.id));
      members_.erase(member);
    }
    while (!reclaim_at_.empty() && reclaim_at_.begin()->first <= now()) {
      reclaim(machine_.account(reclaim_at_.extract(reclaim_at_.begin()).mapped()));
    }
    for (const epoll_event& event : events) {
      if (event.data.fd == descriptor) {
        readable = true;
      } else if ((event.events & EPOLLHUP) == 0) {
        answer(event.data.fd);
      }
    }
  }
}

void KernelModule::answer(int descriptor) {
  if (descriptor == listener_.get()) {
    const int accepted = accept4(descriptor, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (accepted < 0) return;
    watch(accepted);
    members_[accepted] = {Fd(accepted)};
    return;
  }
  Membership& member = members_.at(descriptor);
  Role role{};
  if (!receive_value(member.connection, role) || member.id != 0) return;
  if (role != Role::kNone) member.id = open_account(role, peer_of(member.connection).pid);
  if (role == Role::kNone || member.id != 0) {
    send_value(member.connection, member.id);
  } else {
    members_.erase(descriptor);
  }
}

AccountId KernelModule::open_account(Role role, pid_t pid) {
  uint32_t index = 0;
  while (index < kMaxAccounts && machine_.accounts[index].life != Life::kFree) ++index;
  if (index == kMaxAccounts) return 0;
  Account& account = machine_.accounts[index];
  const AccountId id = std::max<AccountId>(account.id + kMaxAccounts, kMaxAccounts + index);
  std::construct_at(&account);
  account.id = id;
  account.role = role;
  account.pid = pid;
  find_inner_pids(account, machine_.pid_namespace);
  if (machine_.has_cgroup_caps()) account.cgroups = cgroups_of(std::to_string(pid));
  account.life = Life::kAlive;
  machine_.account_count = std::max<uint32_t>(machine_.account_count, index + 1);
  return id;
}

void KernelModule::bury(Account& account) {
  account.life = Life::kDead;
  // A client may see its error, and exit, before terminate_client has replied.
  const bool was_busy = machine_.cancel_work(account.id) && account.error != kTerminatedError;
  bool wedges = false;
  for (const int gpu : machine_.devices()) {
    wedges |= was_busy && account.gpus[gpu].contexts > 0 && account.parent != 0 &&
              machine_.get(Knob::mps_kill_wedges, gpu) != 0;
  }
  if (wedges) machine_.account(account.parent).server_state = ServerState::kWedged;

  for (Account& other : machine_.used_accounts()) {
    if (!other.is(Role::kProgram)) continue;
    const bool orphaned = other.parent == account.id;
    const bool wedged = wedges && other.parent == account.parent;
    if (!orphaned && !wedged) continue;
    other.hung = !orphaned || machine_.choice(Knob::mps_server_death) == "hang";
    if (!other.hung) other.error = kServerDiedError;
    machine_.cancel_work(other.id);
  }
  const Nanos delay = account.role == Role::kExport ? 0 : machine_.get(Knob::exit_delay);
  reclaim_at_.emplace(now() + delay, account.id);
}

void KernelModule::reclaim(Account& account) {
  Departed record{.pid = account.pid};
  bool launched = false;
  // An instance may have been destroyed since the process died, and its number will be used again.
  for (int gpu = 0; gpu < kMaxDevices; ++gpu) {
    if (machine_.gpus[gpu].memory == 0) continue;
    machine_.balance(gpu, account.id) = 0;
    record.launches[gpu] = account.gpus[gpu].launches;
    record.gpu_time[gpu] = account.gpus[gpu].gpu_time;
    launched |= record.launches[gpu] > 0;
  }
  if (launched) machine_.departed[machine_.departed_count % machine_.departed.size()] = record;
  machine_.departed_count += launched ? 1 : 0;
  account.life = Life::kFree;
  while (machine_.account_count > 0 && machine_.used_accounts().back().life == Life::kFree) {
    --machine_.account_count;
  }
}

}  // namespace sim
