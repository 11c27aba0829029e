#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "ui/outline.h"

namespace gpuslice::cli {
namespace {

// The words that can finish what has been typed.
class Offer {
 public:
  explicit Offer(std::string typed) : typed_(std::move(typed)) {}

  void add(const std::string& word, const std::string& description = {}) {
    if (word.starts_with(typed_) && printable(word) == word) {
      text_ += fmt::format("{}\t{}\n", word, description);
    }
  }
  const std::string& text() const { return text_; }

 private:
  std::string typed_;
  std::string text_ = "words\n";
};

std::string complete_value(const Parameter* parameter, const std::string& typed) {
  Offer offer(typed);
  if (parameter == nullptr) return offer.text();
  if (parameter->value_name == "FILE") return "files\n";
  if (parameter->value_name == "DIR") return "directories\n";
  if (parameter->value_name.find('|') != std::string::npos) {
    for (const std::string& choice : split(parameter->value_name, '|')) offer.add(choice);
  }
  try {
    if (parameter->suggest) {
      for (const std::string& value : parameter->suggest()) offer.add(value);
    }
  } catch (const Error&) {
    return offer.text();  // A prompt is no place to say that the agent is not running.
  }
  return offer.text();
}

template <typename Named>
const Named* find_named(const std::vector<Named>& all, std::string_view name) {
  const auto found = std::ranges::find(all, name, &Named::name);
  return found == all.end() ? nullptr : &*found;
}

const Parameter* argument_at(const Outline& command, std::size_t position) {
  for (const Parameter& parameter : command.parameters) {
    if (!parameter.is_option() && (parameter.repeats || position-- == 0)) return &parameter;
  }
  return nullptr;
}

std::string complete_name(const Outline& command, const std::string& typed, bool is_program) {
  Offer offer(typed);
  for (const Outline& subcommand : command.commands) offer.add(subcommand.name, subcommand.help);
  if (typed.empty() && !command.commands.empty()) return offer.text();
  for (const Parameter& parameter : command.parameters) {
    if (parameter.is_option()) offer.add(parameter.name, parameter.help);
  }
  offer.add("--help", "Print a summary");
  if (is_program) offer.add("--version", "Print the version");
  return offer.text();
}

}  // namespace

std::string completions(const Outline& program, const std::vector<std::string>& words) {
  if (words.empty()) return complete_name(program, "", true);
  const Outline* command = &program;
  const std::size_t last = words.size() - 1;
  const std::string& typed = words[last];
  std::size_t arguments = 0;
  bool options_ended = false;
  const auto is_option = [&](const std::string& word) {
    return !options_ended && word.starts_with('-');
  };

  for (std::size_t i = 0; i < last; ++i) {
    if (is_option(words[i])) {
      options_ended = words[i] == "--";
      const Parameter* option = find_named(command->parameters, words[i]);
      const bool takes_value = option != nullptr && !option->value_name.empty();
      if (takes_value && ++i == last) return complete_value(option, typed);
    } else if (command->takes_command) {
      return fmt::format("command {}\n", i);
    } else if (const Outline* subcommand = find_named(command->commands, words[i])) {
      command = subcommand;
    } else {
      ++arguments;
    }
  }

  if (!is_option(typed)) {
    if (command->takes_command && (options_ended || !typed.empty())) {
      return fmt::format("command {}\n", last);
    }
    if (const Parameter* argument = argument_at(*command, arguments)) {
      return complete_value(argument, typed);
    }
  } else if (const std::size_t equals = typed.find('='); equals != std::string::npos) {
    return complete_value(find_named(command->parameters, typed.substr(0, equals)),
                          typed.substr(equals + 1));
  }
  return complete_name(*command, typed, command == &program);
}

}  // namespace gpuslice::cli
