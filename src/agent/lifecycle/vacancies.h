// The rooms that `--keep` holds for the successors of slices that have ended: see policy/vacancy.h.
#pragma once

#include <vector>

#include "agent/journal.h"
#include "agent/loop.h"
#include "slices/slice.h"

namespace gpuslice {

struct Vacancy {
  Slice slice;
  Moment until;

  Moment since() const { return until - slice.keep.value_or(0ms); }
};

class Vacancies {
 public:
  // Reads what the last agent left.
  Vacancies(std::string path, Loop& loop);

  // For a slice that is about to be freed, and has a time to keep its room for. That is cut to
  // what is left of its run time.
  void open(Slice ended, std::optional<double> seconds_left);
  // Ends those that `matches`, and says whether there were any.
  bool close_if(const std::function<bool(const Vacancy&)>& matches);
  bool close(uid_t uid, const std::string& name);
  const Vacancy* find(uid_t uid, const std::string& name) const;
  void restore() { journal_.restore(); }

  bool empty() const { return all_.empty(); }
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  std::string whole() const;

  Loop& loop_;
  std::vector<Vacancy> all_;
  Journal journal_;
};

}  // namespace gpuslice
