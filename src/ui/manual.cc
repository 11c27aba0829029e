#include <fmt/core.h>

#include "base/text.h"
#include "ui/outline.h"

namespace gpuslice::cli {
namespace {

// Hyphens and quotes stay as typed, so that what is copied from the page runs.
std::string roff(std::string_view text) {
  std::string escaped = text.starts_with('.') ? "\\&" : "";
  for (const char letter : text) {
    switch (letter) {
      case '-':
        escaped += "\\-";
        break;
      case '\'':
        escaped += "\\(aq";
        break;
      case '\\':
        escaped += "\\e";
        break;
      default:
        escaped += letter;
    }
  }
  return escaped;
}

std::string usage(const Outline& command, const std::string& path) {
  std::string options;
  std::string arguments;
  for (const Parameter& parameter : command.parameters) {
    if (parameter.is_option()) {
      options = " [\\fIOPTION\\fR...]";
    } else if (parameter.repeats) {
      arguments += fmt::format(" [\\fI{}\\fR...]", roff(parameter.name));
    } else {
      arguments += fmt::format(" \\fI{}\\fR", roff(parameter.name));
    }
  }
  if (command.takes_command) arguments += R"( \-\- \fICOMMAND\fR...)";
  return fmt::format("\\fB{}\\fR{}{}\n", roff(path), options, arguments);
}

std::string details(const Outline& command) {
  std::string text;
  for (const Parameter& parameter : command.parameters) {
    std::vector<std::string> term;
    if (parameter.is_option()) term.push_back("\\fB" + roff(parameter.name));
    if (!parameter.value_name.empty()) term.push_back("\\fI" + roff(parameter.value_name));
    text += fmt::format(".TP\n{}\\fR\n{}\n", join(term, " "), roff(parameter.help));
  }
  for (const std::string& line : words(command.footer, "\n")) {
    text += fmt::format(".PP\n{}\n", roff(line));
  }
  return text;
}

struct Page {
  std::vector<std::string> usages;
  std::string commands;

  void add(const Outline& parent, const std::string& path) {
    if (parent.commands.empty()) usages.push_back(usage(parent, path));
    for (const Outline& command : parent.commands) {
      const std::string name = path + " " + command.name;
      commands += fmt::format(".SS {}\n{}.\n{}", roff(name), roff(command.help), details(command));
      add(command, name);
    }
  }
};

}  // namespace

std::string manual_sections(const Outline& program) {
  Page page;
  page.add(program, program.name);
  return fmt::format(
      ".SH SYNOPSIS\n.nf\n{}.fi\n.SH OPTIONS\n"
      ".TP\n\\fB\\-h\\fR, \\fB\\-\\-help\\fR\nPrint a summary\n"
      ".TP\n\\fB\\-\\-version\\fR\nPrint the version\n{}{}{}",
      join(page.usages, ""), details(program), page.commands.empty() ? "" : ".SH COMMANDS\n",
      page.commands);
}

}  // namespace gpuslice::cli
