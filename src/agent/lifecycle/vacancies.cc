#include "agent/lifecycle/vacancies.h"

#include "protocol/json.h"

namespace gpuslice {

Vacancies::Vacancies(std::string path, Loop& loop)
    : loop_(loop), journal_(std::move(path), [this] { return whole(); }) {
  journal_.replay([this, &boot = boot_id()](std::string_view line) {
    auto record = protocol::decode<protocol::VacancyRecord>(line);
    if (record.boot != boot || record.slice.grants.empty()) return;
    all_.push_back({std::move(record.slice), Moment(record.until)});
  });
}

void Vacancies::open(Slice ended, std::optional<double> seconds_left) {
  if (seconds_left) {
    const auto left = std::chrono::ceil<Milliseconds>(std::chrono::duration<double>(*seconds_left));
    ended.keep = std::min(ended.keep.value_or(0ms), left);
  }
  const Moment until = loop_.in(ended.keep.value_or(0ms));
  all_.push_back({std::move(ended), until});
  journal_.replace();
}

bool Vacancies::close_if(const std::function<bool(const Vacancy&)>& matches) {
  if (std::erase_if(all_, matches) == 0) return false;
  journal_.replace();
  return true;
}

bool Vacancies::close(uid_t uid, const std::string& name) {
  return close_if(
      [&](const Vacancy& one) { return one.slice.uid == uid && one.slice.name == name; });
}

const Vacancy* Vacancies::find(uid_t uid, const std::string& name) const {
  for (const Vacancy& vacancy : all_) {
    if (vacancy.slice.uid == uid && vacancy.slice.name == name) return &vacancy;
  }
  return nullptr;
}

std::string Vacancies::whole() const {
  std::string text;
  for (const auto& [slice, until] : all_) {
    text += protocol::encode(protocol::VacancyRecord{
        boot_id(), slice, std::chrono::ceil<Milliseconds>(until.time_since_epoch())});
  }
  return text;
}

}  // namespace gpuslice
