#include "entry/enclosing.h"

#include <fcntl.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/fd.h"
#include "ledger/layout.h"

namespace gpuslice {
namespace {

std::string ledger_in(const std::string& directory) {
  return fmt::format("{}/{}", directory, ledger::kLedgerFile);
}

// In the order in which the quota library tries them.
std::vector<std::string> places_of_own_slice() {
  std::vector<std::string> places{ledger::kContainerSlice};
  if (auto named = variable(ledger::kSliceVariable)) places.push_back(*std::move(named));
  return places;
}

}  // namespace

std::optional<std::string> slice_named_in(const Environment& environment) {
  const auto directory = environment.get(ledger::kSliceVariable);
  return directory != "" ? directory : std::nullopt;
}

bool is_live_slice(const std::string& directory) {
  return access(ledger_in(directory).c_str(), F_OK) == 0;
}

std::optional<ledger::Terms> terms_in(const std::string& directory) {
  const std::string path = ledger_in(directory);
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  const auto head = std::make_unique<ledger::Head>();
  if (pread(file.get(), static_cast<void*>(head.get()), sizeof *head, 0) == sizeof *head) {
    const std::uint32_t generation = head->generation;
    const ledger::SealedTerms& sealed = head->terms[generation % 2];
    if (head->format == ledger::Format::kSlice && is_intact(sealed, generation))
      return sealed.terms;
  }
  throw Error(Code::kInvalid,
              fmt::format("this slice's ledger {} is damaged, or another release's", path),
              "use one release of gpuslice inside and outside the slice");
}

std::optional<ledger::Terms> enclosing_slice() {
  for (const std::string& directory : places_of_own_slice()) {
    if (auto terms = terms_in(directory)) return terms;
  }
  return std::nullopt;
}

void refuse_to_nest() {
  if (std::ranges::none_of(places_of_own_slice(), is_live_slice)) return;
  throw Error(Code::kInvalid, "this process is in a slice already, and slices do not nest",
              "run the command as it is, or from outside the slice");
}

}  // namespace gpuslice
