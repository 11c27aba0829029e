// The command line, as each subcommand describes it. CLI11 does the work, behind this header
// because it takes many seconds to compile.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace gpuslice::cli {

// A handle on one command or subcommand. The variables bound to it must outlive the parse.
class Parser {
 public:
  struct Node;
  explicit Parser(Node& node) : node_(&node) {}

  // With no help, a subcommand or flag is for gpuslice's own use, and is not listed.
  Parser subcommand(const std::string& name, const std::string& help);
  void footer(const std::string& text);

  void flag(const std::string& name, bool& given, const std::string& help);
  // `take` gets the value. An Error that it throws is reported under the option's name.
  void option(const std::string& name, const std::string& value_name,
              const std::function<void(const std::string&)>& take, const std::string& help);
  void option(const std::string& name, const std::string& value_name,
              std::optional<std::string>& value, const std::string& help);
  // --NAME or --NAME=VALUE, and never --NAME VALUE. A bare one gives `take` an empty string.
  void flag_with_value(const std::string& name, const std::function<void(const std::string&)>& take,
                       const std::string& help);
  void argument(const std::string& name, std::string& value, const std::string& help);  // required
  void arguments(const std::string& name, std::vector<std::string>& values,
                 const std::string& help);
  // What a shell offers for the option or argument `name`. FILE, DIR and a|b need none.
  void suggest(const std::string& name, std::function<std::vector<std::string>()> values);
  // Everything after "--", or from the first word that is not an option, untouched.
  void trailing_command(std::vector<std::string>& command);

  // For an action: each as "--flag" or "--option=VALUE". Those of flag_with_value are left out.
  std::vector<std::string> given_options() const;

  // Judges the arguments together. An Error that it throws counts as a bad argument.
  void check(std::function<void()> judge);
  // What to do if this is the command given; returns the exit status. A command with subcommands
  // needs none. An Error that escapes is printed, and the status is then `failure_status`.
  // Bad arguments give 2, unless that is more.
  void action(std::function<int()> run, int failure_status = 1);
  // From now on this command's failures, bad arguments included, go to `take` and are not printed.
  void divert_failures(std::function<void(const Error&)> take);

 private:
  Node* node_;
};

// Describes a program with `describe`, parses its arguments and runs the action.
int run_program(const std::string& name, const std::string& summary, int argc, char** argv,
                const std::function<void(Parser&)>& describe);

}  // namespace gpuslice::cli
