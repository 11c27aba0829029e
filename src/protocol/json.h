// Messages and records as JSON. Only json.cc includes the JSON library, which is slow to compile.
#pragma once

#include <string>
#include <string_view>

#include "protocol/messages.h"
#include "protocol/records.h"

namespace gpuslice::protocol {

// For Call, Reply, the reports and the records. The result is one line of valid UTF-8, with its
// newline.
template <typename Document>
std::string encode(const Document& document);

// Throws Error(kInvalid) for anything that is not such a document, or is of a later version.
template <typename Document>
Document decode(std::string_view text);

// `text` in quotes, for a document whose format is not ours.
std::string json_string(const std::string& text);

}  // namespace gpuslice::protocol
