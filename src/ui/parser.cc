#include "ui/parser.h"

#include <fcntl.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <list>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "ui/outline.h"
#include "ui/remark.h"

namespace gpuslice::cli {

struct Parser::Node {
  CLI::App* app;
  std::list<Node> children;
  std::function<int()> action;
  int failure_status = 1;
  std::function<void(const Error&)> take_failure;
  std::vector<std::string>* trailing_command = nullptr;
  // The options whose value is optional. CLI11 would read such a value as true or false.
  std::map<std::string, std::function<void(const std::string&)>> flags_with_values;
  std::map<std::string, std::function<std::vector<std::string>()>> suggestions;
};

namespace {

using Node = Parser::Node;
using Take = std::function<void(const std::string&)>;

constexpr int kUsageStatus = 2;

Take naming(const std::string& option, const Take& take) {
  return [=](const std::string& value) {
    try {
      take(value);
    } catch (const Error& error) {
      throw Error(error.code(), fmt::format("{}: {}", option, error.cause()), error.next_step());
    }
  };
}

std::string path_of(const CLI::App* app) {
  return app->get_parent() == nullptr ? app->get_name()
                                      : path_of(app->get_parent()) + " " + app->get_name();
}

// The subcommand that the leading words name. Moves `next` past them.
Node& find_subcommand(Node& node, const std::vector<std::string>& words, std::size_t& next) {
  for (Node& child : node.children) {
    if (next < words.size() && child.app->get_name() == words[next]) {
      return find_subcommand(child, words, ++next);
    }
  }
  return node;
}

[[noreturn]] void reject_word(const Node& node, const char* kind, const std::string& word,
                              const std::vector<std::string>& known) {
  const std::optional<std::string> meant = likely_meant(word, known);
  throw Error(Code::kInvalid, fmt::format("unknown {} '{}'", kind, word),
              fmt::format("{}see '{} --help'", meant ? "did you mean " + *meant + "? If not, " : "",
                          path_of(node.app)));
}

void require_known_command(const Node& node, const std::string& word) {
  if (node.children.empty() || word.starts_with('-')) return;
  std::vector<std::string> known;
  for (const Node& child : node.children) {
    if (!child.app->get_group().empty()) known.push_back(child.app->get_name());
  }
  reject_word(node, "command", word, known);
}

// CLI11 would say that something else is missing, or that the word was "not expected".
void require_known_option(const Node& node, const std::string& name) {
  const bool is_option =
      name.starts_with('-') && name.find_first_not_of("-.0123456789") != std::string::npos;
  if (!is_option || node.app->get_option_no_throw(name) != nullptr) return;
  std::vector<std::string> known;
  for (const CLI::Option* option : node.app->get_options()) {
    if (option->nonpositional() && !option->get_group().empty())
      known.push_back(option->get_name());
  }
  reject_word(node, "option", name, name.size() > 2 ? known : std::vector<std::string>());
}

// Removes, and deals with, the words that CLI11 must not see. It would split a command's "[a,b]".
void take_special_words(const Node& node, std::vector<std::string>& words, std::size_t next) {
  while (next < words.size()) {
    const auto word = words.begin() + static_cast<std::ptrdiff_t>(next);
    const bool ends_options = *word == "--";
    if (node.trailing_command != nullptr && (ends_options || !word->starts_with('-'))) {
      node.trailing_command->assign(word + int(ends_options), words.end());
      words.erase(word, words.end());
      return;
    }
    if (ends_options) return;
    const std::size_t equals = word->find('=');
    const std::string name = word->substr(0, equals);
    require_known_option(node, name);
    if (const auto flag = node.flags_with_values.find(name); flag != node.flags_with_values.end()) {
      flag->second(equals == std::string::npos ? "" : word->substr(equals + 1));
      words.erase(word);
      continue;
    }
    const CLI::Option* option =
        word->starts_with('-') ? node.app->get_option_no_throw(name) : nullptr;
    const bool takes_value = option != nullptr && option->get_items_expected_min() > 0;
    const bool takes_next = takes_value && equals == std::string::npos;
    // As in "--name $UNSET --share=1/4". CLI11 would take the next word, whatever it is.
    if (takes_next ? word + 1 == words.end() || word[1].starts_with("--")
                   : takes_value && equals + 1 == word->size()) {
      throw Error(Code::kInvalid, name + " needs a value");
    }
    next += takes_next ? 2 : 1;
  }
}

Outline outline_of(const Node& node) {
  const CLI::App& app = *node.app;
  Outline outline{app.get_name(), app.get_description(), app.get_footer()};
  outline.takes_command = node.trailing_command != nullptr;
  for (const CLI::Option* option : app.get_options()) {
    const bool is_common = option == app.get_help_ptr() || option == app.get_version_ptr();
    if (is_common || option->get_group().empty()) continue;
    Parameter& parameter = outline.parameters.emplace_back(Parameter{option->get_name()});
    parameter.help = option->get_description();
    if (option->get_positional()) {
      parameter.value_name = parameter.name;
      parameter.repeats = option->get_items_expected_max() > 1;
    } else if (option->get_items_expected_min() > 0) {
      parameter.value_name = option->get_type_name();
    }
    if (const auto found = node.suggestions.find(parameter.name); found != node.suggestions.end()) {
      parameter.suggest = found->second;
    }
  }
  for (const Node& child : node.children) {
    if (!child.app->get_group().empty()) outline.commands.push_back(outline_of(child));
  }
  return outline;
}

// The answer to the build, which asks for --manual, or to a shell, which asks to --complete.
std::optional<std::string> describe_self(const Node& root, const std::vector<std::string>& words) {
  if (words.size() == 1 && words[0] == "--manual") return manual_sections(outline_of(root));
  if (words.empty() || words[0] != "--complete") return std::nullopt;
  return completions(outline_of(root), {words.begin() + 1, words.end()});
}

// Otherwise a socket could get the number of a closed stream, and our messages with it. Like no
// descriptor at all, these can be neither read nor written, and a job does not inherit them.
void reserve_closed_streams() {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/", O_PATH | O_CLOEXEC);
  }
}

}  // namespace

Parser Parser::subcommand(const std::string& name, const std::string& help) {
  node_->app->require_subcommand(0, 1);  // A later word is an argument, even if it names a command.
  CLI::App* app = node_->app->add_subcommand(name, help)->group(help.empty() ? "" : "Commands");
  return Parser(node_->children.emplace_back(Node{app->footer("")}));
}

void Parser::footer(const std::string& text) { node_->app->footer(text); }

void Parser::flag(const std::string& name, bool& given, const std::string& help) {
  CLI::Option* option = node_->app->add_flag(name, given, help);
  if (help.empty()) option->group("");
}

void Parser::option(const std::string& name, const std::string& value_name, const Take& take,
                    const std::string& help) {
  node_->app->add_option_function<std::string>(name, naming(name, take), help)
      ->type_name(value_name);
}

void Parser::option(const std::string& name, const std::string& value_name,
                    std::optional<std::string>& value, const std::string& help) {
  option(
      name, value_name, [&value](const std::string& given) { value = given; }, help);
}

void Parser::flag_with_value(const std::string& name, const Take& take, const std::string& help) {
  CLI::Option* option = node_->app->add_flag(name)->description(help);
  if (help.empty()) option->group("");
  node_->flags_with_values[name] = naming(name, take);
}

void Parser::argument(const std::string& name, std::string& value, const std::string& help) {
  node_->app->add_option(name, value, help)->required()->type_name("");
}

void Parser::arguments(const std::string& name, std::vector<std::string>& values,
                       const std::string& help) {
  node_->app->add_option(name, values, help)->type_name("");
}

void Parser::suggest(const std::string& name, std::function<std::vector<std::string>()> values) {
  node_->suggestions[name] = std::move(values);
}

std::vector<std::string> Parser::given_options() const {
  std::vector<std::string> given;
  for (const CLI::Option* option : node_->app->get_options()) {
    if (option->count() == 0 || !option->nonpositional()) continue;
    const bool has_value = option->get_items_expected_min() > 0;
    given.push_back(option->get_name() + (has_value ? "=" + option->results().back() : ""));
  }
  return given;
}

void Parser::trailing_command(std::vector<std::string>& command) {
  node_->trailing_command = &command;
}

void Parser::check(std::function<void()> judge) { node_->app->callback(std::move(judge)); }

void Parser::action(std::function<int()> run, int failure_status) {
  node_->action = std::move(run);
  node_->failure_status = failure_status;
}

void Parser::divert_failures(std::function<void(const Error&)> take) {
  node_->take_failure = std::move(take);
}

int run_program(const std::string& name, const std::string& summary, int argc, char** argv,
                const std::function<void(Parser&)>& describe) {
  reserve_closed_streams();
  CLI::App app(summary, name);
  app.set_version_flag("--version", name + " " GPUSLICE_VERSION);
  Node root{&app};
  Parser parser(root);
  describe(parser);

  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  if (const auto text = describe_self(root, words)) {
    return int(std::fputs(text->c_str(), stdout) < 0);
  }
  std::size_t next = 0;
  const Node& chosen = find_subcommand(root, words, next);
  int failure_status = std::max(chosen.failure_status, kUsageStatus);
  const auto report = [&](const Error& error) {
    if (chosen.take_failure) {
      chosen.take_failure(error);
    } else {
      remark(fmt::format("{}: {}", name, error.what()));
    }
    return failure_status;
  };
  try {
    if (next < words.size()) require_known_command(chosen, words[next]);
    take_special_words(chosen, words, next);
    std::reverse(words.begin(), words.end());
    app.parse(words);
    if (!chosen.action) {
      write_remark(STDERR_FILENO, app.help());
      return kUsageStatus;
    }
    failure_status = chosen.failure_status;
    const int status = chosen.action();
    if (std::fflush(stdout) != 0) throw_errno("write to", "standard output");
    return status;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return report(
        {Code::kInvalid, error.what(), fmt::format("see '{} --help'", path_of(chosen.app))});
  } catch (const Error& error) {
    return report(error);
  } catch (const std::exception& error) {
    return report({Code::kSystem, error.what()});
  }
}

}  // namespace gpuslice::cli
