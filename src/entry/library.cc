#include "entry/library.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cstring>

#include "base/error.h"
#include "base/files.h"
#include "base/installation.h"
#include "protocol/state_directory.h"

namespace gpuslice {
namespace {

bool read_elf_header(const Fd& file, Elf64_Ehdr& header) {
  return read(file.get(), &header, sizeof header) == sizeof header &&
         std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 &&
         header.e_ident[EI_CLASS] == ELFCLASS64;
}

std::optional<std::string> why_unloadable(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) return describe_errno(errno);
  // Root can open it all the same, but a job that changes user could not.
  if ((status.st_mode & (S_IRUSR | S_IRGRP | S_IROTH)) == 0) return describe_errno(EACCES);
  Elf64_Ehdr header{};
  if (!read_elf_header(file, header) || header.e_type != ET_DYN) {
    return "it is not a shared library";
  }
  if (header.e_shoff + std::size_t{header.e_shnum} * header.e_shentsize >
      std::size_t(status.st_size)) {
    return "it is cut short";
  }
  if (struct statvfs volume{};
      fstatvfs(file.get(), &volume) == 0 && (volume.f_flag & ST_NOEXEC) != 0) {
    return "its filesystem is mounted noexec";
  }
  return std::nullopt;
}

// The loader replaces $ORIGIN, $LIB and $PLATFORM, with or without braces.
bool is_preloadable(std::string_view path) {
  return path.find_first_of(kPreloadSeparators) == std::string_view::npos &&
         path.find('$') == std::string_view::npos;
}

// LD_PRELOAD has no quoting, so a path with a space, a colon or a token is reached through a link.
std::string link_with_plain_name(const std::string& library) {
  StateDirectory state = StateDirectory::for_client();
  if (!state.allows_agent_on_demand() || !is_preloadable(state.path())) {
    state = StateDirectory::personal();
  }
  state.claim();
  const std::string link =
      fmt::format("{}/{}{:x}", state.path(), StateDirectory::kLibraryLinkPrefix,
                  std::hash<std::string>()(library));
  if (symlink(parent_path(library).c_str(), link.c_str()) != 0 && errno != EEXIST) {
    throw_errno("create", link);
  }
  return fmt::format("{}/{}", link, kQuotaLibrary);
}

}  // namespace

std::string installed_quota_library() { return installed_library(kQuotaLibrary); }

std::string loadable_quota_library() {
  std::string path = installed_quota_library();
  if (const auto why = why_unloadable(path)) {
    throw Error(Code::kSystem, fmt::format("cannot load the quota library {}: {}", path, *why),
                "make it readable or reinstall gpuslice, since no limit would hold without it");
  }
  return path;
}

std::string preloadable_quota_library() {
  const std::string path = loadable_quota_library();
  return is_preloadable(path) ? path : link_with_plain_name(path);
}

std::optional<std::string> searchable_library_directory() {
  std::string directory = parent_path(installed_quota_library());
  const auto is_anothers = [](const std::string& name) {
    return name.find(".so") != std::string::npos && !name.starts_with("libgpuslice");
  };
  if (directory.find_first_of(":;$\n") != std::string::npos ||
      std::ranges::any_of(list_directory(directory), is_anothers)) {
    return std::nullopt;
  }
  return directory;
}

bool is_static_program(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  Elf64_Ehdr header{};
  if (!read_elf_header(file, header)) return false;
  std::vector<Elf64_Phdr> segments(header.e_phnum);
  const auto size = static_cast<ssize_t>(segments.size() * sizeof(Elf64_Phdr));
  return pread(file.get(), segments.data(), size, static_cast<off_t>(header.e_phoff)) == size &&
         std::ranges::count(segments, Elf64_Word{PT_INTERP}, &Elf64_Phdr::p_type) == 0;
}

bool has_lost_quota_library(const Process& process, const Environment& environment) {
  if (environment.get(kPreloadVariable).value_or("").find(kQuotaLibrary) == std::string::npos) {
    return false;
  }
  const auto maps = read_file(fmt::format("/proc/{}/maps", process.pid), SIZE_MAX);
  return maps && !maps->empty() && maps->find(kQuotaLibrary) == std::string::npos;
}

}  // namespace gpuslice
