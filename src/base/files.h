// Files and directories. Failures throw an Error that names the path. No descriptor survives exec.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace gpuslice {

Fd open_file(const std::string& path, int flags, mode_t mode = 0600);

// Up to `limit` bytes from the start of the file, or nothing (with errno set) if it cannot be read.
// It throws in a shortage, which must not pass for the file's absence. It never blocks on a FIFO.
std::optional<std::string> read_file(const std::string& path, std::size_t limit = 1 << 20);

void write_all(int fd, std::string_view data, std::string_view name);

// Readers see the old contents or the new, even if the writer is killed.
void replace_file(const std::string& path, std::string_view contents, mode_t mode = 0600);

// Creates the directory, and its parents, unless it is there. A new one gets exactly `mode`.
void make_directory(const std::string& path, mode_t mode);

// The names in a directory; none if it is missing. It throws in a shortage.
std::vector<std::string> list_directory(const std::string& path);

// What fstatat(2) says, or nothing if there is no such file for us. It throws in a shortage.
using FileStatus = struct stat;
std::optional<FileStatus> status_of(const std::string& path, int flags = 0,
                                    int directory = AT_FDCWD);

// Equal for two paths or descriptors only if they lead to the same file.
using FileIdentity = std::pair<dev_t, ino_t>;
std::optional<FileIdentity> identity_of(const std::string& path);  // nothing if there is no file
FileIdentity identity_of(const Fd& file);

// Removes what it can, following no links.
void remove_tree(const std::string& path) noexcept;

std::string absolute_path(const std::string& path);
std::string parent_path(const std::string& path);
std::string base_name(const std::string& path);

}  // namespace gpuslice
