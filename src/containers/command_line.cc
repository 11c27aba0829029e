#include "containers/command_line.h"

#include <algorithm>

#include "base/files.h"
#include "base/text.h"

namespace gpuslice::containers {
namespace {

// A program that runs the command which follows its own options and operands.
struct Prefix {
  std::string_view program;
  std::string_view options_with_values;
  std::size_t operands = 0;
};

constexpr Prefix kPrefixes[] = {
    {"chrt", "-D -P -T", 1},
    {"doas", "-C -u"},
    {"env", "-C -S -u --chdir --split-string --unset"},
    {"ionice", "-c -n --class --classdata"},
    {"nice", "-n --adjustment"},
    {"nohup", ""},
    {"numactl", "-C -N -i -m -p --cpunodebind --interleave --membind --physcpubind --preferred"},
    {"run0", "-D -g -u --chdir --group --user"},
    {"setsid", ""},
    {"stdbuf", "-e -i -o --error --input --output"},
    {"sudo", "-C -D -R -T -g -p -r -t -u --chdir --group --prompt --user"},
    {"taskset", "", 1},
    {"time", "-f -o --format --output"},
    {"timeout", "-k -s --kill-after --signal", 1},
};

}  // namespace

bool is_among(const std::string& word, std::string_view list) {
  return std::ranges::count(words(list), word) != 0;
}

std::vector<Option> take_options(const std::vector<std::string>& line, std::size_t& next,
                                 const std::function<bool(const std::string&)>& takes_value) {
  std::vector<Option> options;
  const auto following = [&] { return next < line.size() ? line[next++] : std::string(); };
  while (next < line.size() && line[next].starts_with('-')) {
    const std::string& word = line[next++];
    if (word == "--") break;
    if (word == "-" || word.starts_with("--")) {
      const std::size_t equals = word.find('=');
      const std::string name = word.substr(0, equals);
      options.push_back({name, equals != word.npos ? word.substr(equals + 1)
                               : takes_value(name) ? following()
                                                   : "true"});
      continue;
    }
    for (std::size_t i = 1; i < word.size(); ++i) {
      const std::string name{'-', word[i]};
      const std::string rest = word.substr(i + 1);
      if (!takes_value(name) && !rest.starts_with('=')) {
        options.push_back({name, "true"});
        continue;
      }
      options.push_back(
          {name, rest.empty() ? following() : rest.substr(rest.starts_with('=') ? 1 : 0)});
      break;
    }
  }
  return options;
}

std::vector<Stage> stages_of(const std::vector<std::string>& line) {
  std::vector<Stage> stages;
  for (std::size_t next = 0; next < line.size();) {
    Stage& stage = stages.emplace_back(Stage{base_name(line[next]), next});
    const Prefix* prefix =
        std::ranges::find(kPrefixes, std::string_view(stage.program), &Prefix::program);
    if (prefix == std::end(kPrefixes)) break;
    stage.options = take_options(line, ++next, [&](const std::string& name) {
      return is_among(name, prefix->options_with_values);
    });
    for (std::size_t equals = 0;
         next < line.size() && (equals = line[next].find('=')) != std::string::npos; ++next) {
      stage.options.push_back({line[next].substr(0, equals), line[next].substr(equals + 1)});
    }
    next += prefix->operands;
  }
  return stages;
}

std::vector<std::string> last_command_of(const Stage& stage, const std::vector<std::string>& line) {
  if (!is_among(stage.program, "bash dash sh zsh") || line.size() < stage.index + 3 ||
      line[stage.index + 1] != "-c") {
    return {};
  }
  std::string script = line[stage.index + 2];
  for (const char* redirection : {">&", "<&", "&>"}) {
    for (std::size_t at = 0; (at = script.find(redirection, at)) != script.npos;)
      script.replace(at, 2, ">");
  }
  std::vector<std::string> last;
  for (const std::string& command : words(script, ";&\n")) {
    if (!trim(command).empty()) last = words(command);
  }
  if (!last.empty() && last.front() == "exec") last.erase(last.begin());
  if (!last.empty() && last.front().find('=') != script.npos) last.insert(last.begin(), "env");
  return last;
}

}  // namespace gpuslice::containers
