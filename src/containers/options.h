// The options of `gpuslice run` as one string, which is how a container carries them. They are
// separated by spaces, and a word with a space in it goes in double quotes.
#pragma once

#include <string>
#include <vector>

namespace gpuslice::containers {

std::string options_text(const std::vector<std::string>& options);
std::vector<std::string> options_in(std::string_view text);

}  // namespace gpuslice::containers
