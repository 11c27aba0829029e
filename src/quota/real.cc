#include "quota/real.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <span>

#include "quota/runtime.h"

namespace gpuslice::quota {
namespace {

#if defined(__x86_64__)
constexpr const char* kDlsymVersion = "GLIBC_2.2.5";
#else
constexpr const char* kDlsymVersion = "GLIBC_2.17";
#endif

// A handle is never closed, so the addresses taken from it stay good.
constinit std::atomic<void*> cuda_handle = nullptr;
constinit std::atomic<void*> nvml_handle = nullptr;
constinit std::atomic<Dlsym> glibc_dlsym = nullptr;

// The names of the libraries that were loaded after the one that holds an address, each with its
// zero. They are copied, since the loader must not be called while it lists them.
struct LaterLibraries {
  std::uintptr_t address;
  Buffer<char> names{1 << 18};
  std::size_t size = 0;
  bool has_passed = false;

  void visit(const dl_phdr_info& library) {
    const std::size_t length = std::strlen(library.dlpi_name) + 1;
    if (has_passed && size + length <= names.size()) {
      std::memcpy(&names[size], library.dlpi_name, length);
      size += length;
    }
    for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
      has_passed = has_passed || (segment.p_type == PT_LOAD &&
                                  address - library.dlpi_addr - segment.p_vaddr < segment.p_memsz);
    }
  }
};

}  // namespace

Dlsym real_dlsym() {
  if (glibc_dlsym == nullptr) {
    glibc_dlsym = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", kDlsymVersion));
  }
  return glibc_dlsym;
}

void* find_real(const char* name, Loading loading) {
  const KeepErrno keep;
  const bool is_nvml = name[0] == 'n';
  std::atomic<void*>& handle = is_nvml ? nvml_handle : cuda_handle;
  if (handle == nullptr) {
    const int flags = RTLD_LAZY | (loading == Loading::kNever ? RTLD_NOLOAD : 0);
    if (void* opened = dlopen(is_nvml ? "libnvidia-ml.so.1" : "libcuda.so.1", flags)) {
      handle = opened;
    }
  }
  void* function = handle != nullptr ? real_dlsym()(handle, name) : nullptr;
  if (function == nullptr) dlerror();  // The error is ours, and not for the program to find.
  return function;
}

bool is_real_next_after(const void* caller, const char* name) {
  const void* const real = find_real(name, Loading::kNever);
  if (real == nullptr) return false;
  const KeepErrno keep;
  LaterLibraries later{reinterpret_cast<std::uintptr_t>(caller)};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* list) {
        static_cast<LaterLibraries*>(list)->visit(*library);
        return 0;
      },
      &later);
  bool is_next = true;
  for (std::size_t at = 0; is_next && at < later.size; at += std::strlen(&later.names[at]) + 1) {
    void* const library = dlopen(&later.names[at], RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const void* const found = real_dlsym()(library, name);
    dlclose(library);
    if (library == (name[0] == 'n' ? nvml_handle : cuda_handle)) break;
    is_next = found == nullptr || found == real;
  }
  dlerror();
  return is_next;
}

}  // namespace gpuslice::quota
