#include "containers/options.h"

#include <iomanip>
#include <sstream>

#include "base/text.h"

namespace gpuslice::containers {

std::string options_text(const std::vector<std::string>& options) {
  std::ostringstream text;
  for (const std::string& word : options) {
    if (text.tellp() > 0) text << ' ';
    if (word.find_first_of(kWhitespace) == word.npos) {
      text << word;
    } else {
      text << std::quoted(word);
    }
  }
  return text.str();
}

std::vector<std::string> options_in(std::string_view text) {
  // An --env-file, and a list in Compose, hand on the quotes that people put around a value.
  text = trim(text);
  if (text.size() > 1 && (text[0] == '"' || text[0] == '\'') && text.back() == text[0]) {
    text = text.substr(1, text.size() - 2);
  }
  std::istringstream stream{std::string(text)};
  std::vector<std::string> options;
  for (std::string word; stream >> std::quoted(word);) options.push_back(word);
  return options;
}

}  // namespace gpuslice::containers
