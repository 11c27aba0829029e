#include "config/field.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"
#include "base/utf8.h"

namespace gpuslice {
namespace {

using Kind = yaml::Node::Kind;

std::string shortened(const std::string& text) { return abbreviate(text, 64); }

std::string advice(const std::string& unknown, const std::vector<std::string>& known) {
  if (const auto meant = likely_meant(shortened(unknown), known)) {
    return fmt::format("did you mean {}?", *meant);
  }
  return "the keys here are " + join(known, ", ");
}

}  // namespace

Field::Field(yaml::NodePointer root, const std::string& file_name)
    : node_(std::move(root)), file_name_(&file_name) {}

Field Field::of_setting(const std::map<std::string, std::string>& settings,
                        const std::string& key) {
  Field made;
  made.path_ = key;
  if (const auto found = settings.find(key); found != settings.end()) {
    made.node_ = std::make_shared<yaml::Node>(
        yaml::Node{.kind = yaml::Node::Kind::kScalar, .text = found->second});
  }
  return made;
}

Field Field::child(std::string name, std::size_t line, yaml::NodePointer node) const {
  Field made(std::move(node), *file_name_);
  made.line_ = line;
  made.path_ = path_ + (path_.empty() || name.starts_with('[') ? "" : ".") + shortened(name);
  made.name_ = std::move(name);
  return made;
}

void Field::allow(const std::vector<std::string>& keys) const {
  std::vector<std::string> here;
  std::map<std::string, std::vector<std::string>> below;
  for (const std::string& key : keys) {
    const std::size_t dot = key.find('.');
    const auto [entry, is_new] = below.try_emplace(lower_case(key.substr(0, dot)));
    if (is_new) here.push_back(key.substr(0, dot));
    if (dot != std::string::npos) entry->second.push_back(key.substr(dot + 1));
  }
  std::map<std::string, std::size_t> lines;
  for (const Field& member : members()) {
    const auto known = below.find(lower_case(member.name_));
    if (known == below.end()) member.fail("there is no such key", advice(member.name_, here));
    if (const auto [first, is_new] = lines.emplace(known->first, member.line_); !is_new) {
      member.fail(fmt::format("it is also given on line {}", first->second), "keep one");
    }
    if (!known->second.empty()) member.allow(known->second);
  }
}

Field Field::operator[](std::string_view path) const {
  const std::size_t dot = path.find('.');
  const std::string key(path.substr(0, dot));
  Field found = child(key, line_, nullptr);
  for (const Field& member : members()) {
    if (lower_case(member.name_) == lower_case(key)) found = member;
  }
  return dot == std::string_view::npos ? found : found[path.substr(dot + 1)];
}

std::vector<Field> Field::members() const {
  if (!*this) return {};
  if (node_->kind != Kind::kMapping) reject("a set of keys", "write each as KEY: VALUE");
  std::vector<Field> all;
  all.reserve(node_->entries.size());
  for (const auto& [key, line, value] : node_->entries) all.push_back(child(key, line, value));
  return all;
}

std::vector<Field> Field::items() const {
  if (!*this) return {};
  if (node_->kind != Kind::kList) reject("a list", "begin each item with a dash");
  std::vector<Field> all;
  all.reserve(node_->entries.size());
  for (const auto& [key, line, value] : node_->entries) {
    all.push_back(child(fmt::format("[{}]", all.size()), line, value));
  }
  return all;
}

const std::string& Field::text() const {
  if (!*this) fail("it is missing", "give it a value");
  if (!is_scalar()) reject("a single value", "write it as KEY: VALUE");
  return node_->text;
}

bool Field::boolean() const {
  const std::string word = lower_case(text());
  if (word == "true" || word == "yes" || word == "y" || word == "on") return true;
  if (word == "false" || word == "no" || word == "n" || word == "off") return false;
  reject("true or false", "write one of those");
}

int Field::integer(int least, int most) const {
  std::string_view digits = text();
  if (digits.starts_with('+')) digits.remove_prefix(1);
  if (const std::size_t last = digits.find_last_not_of('0');
      last != std::string_view::npos && digits[last] == '.') {
    digits = digits.substr(0, last);  // 4.0, as some JSON writers have it
  }
  const auto value = parse_integer<int>(digits);
  if (!value || *value < least || *value > most) {
    reject(fmt::format("a whole number from {} to {}", least, most), "write one that is");
  }
  if (digits.starts_with('0') && *value >= 8) {
    reject("the same number to every YAML reader", "leave out the leading zero");
  }
  return *value;
}

std::string Field::describe(std::string_view remark) const {
  if (file_name_ == nullptr)
    return printable(fmt::format("the agent's setting {}: {}", path_, remark));
  return printable(fmt::format("{} line {}: {}{}{}", *file_name_, line_, path_,
                               path_.empty() ? "" : ": ", remark));
}

void Field::fail(std::string_view why, const std::string& next_step) const {
  throw Error(Code::kInvalid, describe(first_bytes(why, 256)), next_step);
}

void Field::reject(std::string_view what, const std::string& next_step) const {
  const std::string value = is_scalar() ? fmt::format("'{}'", shortened(node_->text)) : "this";
  fail(fmt::format("{} is not {}", value, what), next_step);
}

}  // namespace gpuslice
