// Words for people, as opposed to a command's result.
#pragma once

#include <unistd.h>

#include <string_view>

namespace gpuslice::cli {

// Writes `text` at once. If the stream is closed or full, or its reader has gone, the text is lost
// and nothing else happens: no exception, no SIGPIPE, and so no change to the exit status.
void write_remark(int stream, std::string_view text) noexcept;

// One line of it, made printable.
void remark(std::string_view line, int stream = STDERR_FILENO);

}  // namespace gpuslice::cli
