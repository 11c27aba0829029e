// An Entry as a spec of the Container Device Interface, which container runtimes read.
#pragma once

#include "entry/entry.h"

namespace gpuslice::cdi {

// Where runtimes look for specs that are made at run time, and for those that are installed.
inline constexpr const char* kDynamicDirectory = "/var/run/cdi";
inline constexpr const char* kStaticDirectory = "/etc/cdi";

// A program that the runtime runs on the host.
struct Hook {
  std::string stage;                     // such as "createRuntime"
  std::vector<std::string> arguments;    // The first is the program's absolute path.
  std::vector<std::string> environment;  // NAME=value
};

// A runtime cannot unset a variable, so assignments with no value are left out.
struct Edits {
  Entry entry;
  std::vector<Hook> hooks;
};

// A container asks for it as KIND=NAME. Its edits must not be empty.
struct NamedEdits {
  std::string name;
  Edits edits;
};

struct Spec {
  std::string kind;  // VENDOR/CLASS
  Edits common;      // applied once, for any number of its devices
  std::vector<NamedEdits> devices;
};

// For a file whose name ends in ".json". Throws Error(kInvalid) for a path that is not UTF-8.
std::string to_json(const Spec& spec);

}  // namespace gpuslice::cdi
