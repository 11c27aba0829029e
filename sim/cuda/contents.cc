#include "cuda/contents.h"

#include <algorithm>
#include <map>

#include "cuda/process.h"

namespace sim::cuda::contents {
namespace {

struct Extent {
  Address start, end;
  std::shared_ptr<const std::string> pattern;
  Address origin;  // Where the pattern's first byte lies, which a split leaves as it was.
};

// By their ends, so that upper_bound finds the first that reaches past an address. None overlap.
auto& extents = immortal<std::map<Address, Extent>>();

void insert(const Extent& extent) {
  if (extent.start < extent.end) extents.emplace(extent.end, extent);
}

// The parts of the extents that lie in a range.
std::vector<Extent> within(Address start, Address end) {
  std::vector<Extent> parts;
  for (auto next = extents.upper_bound(start); next != extents.end() && next->second.start < end;
       ++next) {
    const Extent& whole = next->second;
    parts.push_back(
        {std::max(whole.start, start), std::min(whole.end, end), whole.pattern, whole.origin});
  }
  return parts;
}

void erase(Address start, Address end) {
  for (const Extent& part : within(start, end)) {
    const Extent whole = extents.extract(extents.upper_bound(part.start)).mapped();
    insert({whole.start, part.start, whole.pattern, whole.origin});
    insert({part.end, whole.end, whole.pattern, whole.origin});
  }
}

}  // namespace

void write(Address to, uint64_t size, std::string pattern) {
  erase(to, to + size);
  if (pattern.find_first_not_of('\0') == pattern.npos) return;
  insert({to, to + size, std::make_shared<const std::string>(std::move(pattern)), to});
}

void read(std::span<char> to, Address from) {
  std::ranges::fill(to, 0);
  for (const auto& [start, end, pattern, origin] : within(from, from + to.size())) {
    for (Address next = start; next < end;) {
      next += pattern->copy(&to[next - from], end - next, (next - origin) % pattern->size());
    }
  }
}

void copy(Address to, Address from, uint64_t size) {
  const std::vector<Extent> parts = within(from, from + size);
  erase(to, to + size);
  const Address shift = to - from;
  for (const auto& [start, end, pattern, origin] : parts) {
    insert({start + shift, end + shift, pattern, origin + shift});
  }
}

void forget() { extents.clear(); }

}  // namespace sim::cuda::contents
