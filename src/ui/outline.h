// What a program's command line offers its users: the source of its manual and its completions.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace gpuslice::cli {

// An option or a positional argument.
struct Parameter {
  std::string name;        // an option's begins with "--"
  std::string value_name;  // empty for a flag; an argument's is its name
  std::string help;
  bool repeats = false;
  std::function<std::vector<std::string>()> suggest;  // values worth offering; may be empty

  bool is_option() const { return name.starts_with('-'); }
};

struct Outline {
  std::string name;
  std::string help;
  std::string footer;
  std::vector<Parameter> parameters;
  bool takes_command = false;
  std::vector<Outline> commands;
};

// The SYNOPSIS, OPTIONS and COMMANDS sections of a manual page, in man(7)'s macros.
std::string manual_sections(const Outline& program);

// What the scripts in packaging/completions ask for. `words` follow the program's name, and the
// last is the one being typed. The first line of the answer says what to complete it with:
//
//   words          the lines that follow, each a word, a tab and its description
//   files, directories
//   command N      whatever suits the command that begins at words[N]
//
// In --option=VALUE, the answer is for VALUE alone.
std::string completions(const Outline& program, const std::vector<std::string>& words);

}  // namespace gpuslice::cli
