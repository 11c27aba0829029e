// Reading other programs' command lines, far enough to find the program that does the work.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace gpuslice::containers {

// Whether `word` is one of the words in `list`.
bool is_among(const std::string& word, std::string_view list);

struct Option {
  std::string name;   // "--name", or "-d"
  std::string value;  // "true" for a bare flag
};

// Reads options as getopt and Go's pflag do, and moves `next` to the first word that is none.
std::vector<Option> take_options(const std::vector<std::string>& line, std::size_t& next,
                                 const std::function<bool(const std::string&)>& takes_value);

struct Stage {
  std::string program;  // without its directory
  std::size_t index = 0;
  std::vector<Option> options;  // of a prefix, with each NAME=value that it sets
};

// Each program that runs the next, as in `sudo -u bob nice -n 5 python`, and then the last.
std::vector<Stage> stages_of(const std::vector<std::string>& line);

// If the stage is a shell with a script, roughly the command that it ends with. Otherwise empty.
std::vector<std::string> last_command_of(const Stage& stage, const std::vector<std::string>& line);

}  // namespace gpuslice::containers
