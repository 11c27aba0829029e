#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "config/yaml.h"

namespace gpuslice {

// One place in a configuration file, which knows its own line and key and so can say what is wrong
// there. A key that is missing reads like one with no value. Failures throw Error(kInvalid).
class Field {
 public:
  // `file_name` must outlive every field of the file.
  Field(yaml::NodePointer root, const std::string& file_name);
  // One of the settings that an agent has reported, which are in no file.
  static Field of_setting(const std::map<std::string, std::string>& settings,
                          const std::string& key);

  explicit operator bool() const { return node_ && node_->kind != yaml::Node::Kind::kNull; }
  bool is_scalar() const { return node_ && node_->kind == yaml::Node::Kind::kScalar; }
  const std::string& name() const { return name_; }

  // Refuses a key that is given twice or is not among `keys`, suggesting the nearest. A key with
  // dots in it is a path, and is checked all the way down.
  void allow(const std::vector<std::string>& keys) const;

  // Keys match in any case, as in NVIDIA's plugin. `path` may have dots.
  Field operator[](std::string_view path) const;
  std::vector<Field> members() const;  // of a mapping
  std::vector<Field> items() const;    // of a list

  const std::string& text() const;
  bool boolean() const;
  int integer(int least, int most) const;

  // `parse(text())`, with any Error that it throws told as this field's.
  template <typename Parse>
  auto parsed(Parse parse) const {
    const std::string& value = text();
    try {
      return parse(value);
    } catch (const Error& error) {
      fail(error.cause(), error.next_step());
    }
  }

  std::string describe(std::string_view remark) const;  // "FILE line N: KEY: REMARK"
  [[noreturn]] void fail(std::string_view why, const std::string& next_step) const;
  // Fails with "'VALUE' is not WHAT".
  [[noreturn]] void reject(std::string_view what, const std::string& next_step) const;

 private:
  Field() = default;
  Field child(std::string name, std::size_t line, yaml::NodePointer node) const;

  yaml::NodePointer node_;
  const std::string* file_name_ = nullptr;  // null for an agent's setting
  std::size_t line_ = 1;
  std::string name_;
  std::string path_;
};

}  // namespace gpuslice
