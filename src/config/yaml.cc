#include "config/yaml.h"

#include <yaml.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "base/utf8.h"

namespace gpuslice::yaml {
namespace {

constexpr int kDeepest = 16;
constexpr std::size_t kMostWeight = 4 * kLargestFile;  // with every alias written out
constexpr std::size_t kNodeWeight = 32;                // beyond its text

// libyaml refuses a tab in several places where it can only be a blank: after a dash, before a
// comment, on an empty line. No setting holds one. A tab that indents YAML is left to be refused.
// No-break spaces come with text that is copied from a web page.
std::string with_plain_blanks(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) return std::string(text);  // UTF-16
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool no_break_space = text.substr(i).starts_with("\xc2\xa0");
    plain += no_break_space ? ' ' : text[i];
    if (no_break_space) ++i;
  }
  bool indenting = true;
  for (std::size_t i = 0; i < plain.size();) {
    const std::size_t next = std::min(plain.find_first_not_of(" \t", i), plain.size());
    const char following = next < plain.size() ? plain[next] : '\n';
    if (!indenting || std::string_view("\r\n#{").find(following) != std::string_view::npos) {
      plain.replace(i, next - i, next - i, ' ');
    }
    indenting = following == '\n' || following == '\r';
    i = next + 1;
  }
  return plain;
}

std::string text_of(const yaml_char_t* characters) {
  return characters == nullptr ? "" : reinterpret_cast<const char*>(characters);
}

class Parser {
 public:
  Parser(std::string_view text, const std::string& file_name)
      : text_(with_plain_blanks(text)), file_name_(file_name) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, reinterpret_cast<const unsigned char*>(text_.data()),
                                 text_.size());
  }
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;
  ~Parser() {
    yaml_event_delete(&event_);
    yaml_parser_delete(&parser_);
  }

  NodePointer document() {
    NodePointer root = std::make_shared<Node>();
    while (advance() != YAML_STREAM_END_EVENT) {
      if (event_.type != YAML_DOCUMENT_START_EVENT) continue;
      advance();
      const std::size_t first_line = line();
      NodePointer next = node(0);
      if (next->kind == Node::Kind::kNull) continue;
      if (root->kind != Node::Kind::kNull) {
        fail(first_line, "a second document begins", "keep all settings in one");
      }
      root = std::move(next);
    }
    return root;
  }

 private:
  struct Anchored {
    NodePointer node;
    std::size_t weight;
    int height;
  };

  std::size_t line() const { return event_.start_mark.line + 1; }

  [[noreturn]] void fail(std::size_t at, std::string_view why, const std::string& next_step) const {
    throw Error(Code::kInvalid, printable(fmt::format("{} line {}: {}", file_name_, at, why)),
                next_step);
  }

  [[noreturn]] void fail_syntax() const {
    std::size_t at = parser_.problem_mark.line + 1;
    std::string why = parser_.problem == nullptr ? "it cannot be read" : parser_.problem;
    if (parser_.error == YAML_READER_ERROR) {
      const std::string_view before = std::string_view(text_).substr(0, parser_.problem_offset);
      at = std::count(before.begin(), before.end(), '\n') + 1;
      fail(at, why, "save the file as UTF-8 text");
    }
    const std::vector<std::string> lines = split(text_, '\n');
    const std::string source = at <= lines.size() ? lines[at - 1] : "";
    if (parser_.context != nullptr && parser_.context_mark.line + 1 != at) {
      why +=
          fmt::format(" {} that begins on line {}", parser_.context, parser_.context_mark.line + 1);
    }
    if (!trim(source).empty()) why += fmt::format(", at '{}'", first_bytes(trim(source), 60));
    const bool has_tab = source.find('\t') != std::string::npos;
    fail(at, why,
         has_tab ? "indent YAML with spaces, not tabs" : "check its indentation and quotes");
  }

  yaml_event_type_t advance() {
    yaml_event_delete(&event_);
    if (yaml_parser_parse(&parser_, &event_) == 0) fail_syntax();
    return event_.type;
  }

  void grow(std::size_t weight, int depth) {
    weight_ += weight;
    deepest_ = std::max(deepest_, depth);
    if (depth > kDeepest) {
      fail(line(), fmt::format("it is nested more than {} deep", kDeepest),
           "no setting needs that");
    }
    if (weight_ > kMostWeight) {
      fail(line(), "it holds too many values, counting those that aliases repeat",
           "no configuration needs so many");
    }
  }

  // The node that begins with the current event, which is left at the node's last.
  NodePointer node(int depth) {
    if (event_.type == YAML_ALIAS_EVENT) return alias(depth);
    const std::size_t weight_before = weight_;
    const int deepest_before = std::exchange(deepest_, depth);
    grow(kNodeWeight, depth);

    auto made = std::make_shared<Node>();
    std::string anchor;
    if (event_.type == YAML_SCALAR_EVENT) {
      anchor = text_of(event_.data.scalar.anchor);
      read_scalar(*made);
    } else if (event_.type == YAML_SEQUENCE_START_EVENT) {
      anchor = text_of(event_.data.sequence_start.anchor);
      made->kind = Node::Kind::kList;
      while (advance() != YAML_SEQUENCE_END_EVENT) {
        made->entries.push_back({"", line(), node(depth + 1)});
      }
    } else {
      anchor = text_of(event_.data.mapping_start.anchor);
      read_mapping(*made, depth);
    }
    // Recorded last, so that nothing can contain itself.
    if (!anchor.empty()) anchors_[anchor] = {made, weight_ - weight_before, deepest_ - depth};
    deepest_ = std::max(deepest_, deepest_before);
    return made;
  }

  NodePointer alias(int depth) {
    const std::string name = text_of(event_.data.alias.anchor);
    const auto found = anchors_.find(name);
    if (found == anchors_.end()) {
      fail(line(), fmt::format("the alias *{} has no anchor before it", first_bytes(name, 60)),
           "define the anchor first");
    }
    grow(found->second.weight, depth + found->second.height);
    return found->second.node;
  }

  void read_scalar(Node& made) {
    const auto& scalar = event_.data.scalar;
    made.text = trim({reinterpret_cast<const char*>(scalar.value), scalar.length});
    grow(made.text.size(), 0);
    const bool is_null = scalar.style == YAML_PLAIN_SCALAR_STYLE &&
                         (made.text.empty() || made.text == "~" || lower_case(made.text) == "null");
    made.kind = is_null ? Node::Kind::kNull : Node::Kind::kScalar;
  }

  void read_mapping(Node& made, int depth) {
    made.kind = Node::Kind::kMapping;
    std::vector<Entry> merged;
    std::set<std::string> own;
    while (advance() != YAML_MAPPING_END_EVENT) {
      const std::size_t at = line();
      const NodePointer key = node(depth + 1);
      if (key->kind != Node::Kind::kScalar) fail(at, "a key is not a word", "write KEY: VALUE");
      advance();
      const Entry entry{key->text, at, node(depth + 1)};
      if (entry.key != "<<") {
        made.entries.push_back(entry);
        own.insert(entry.key);
        continue;
      }
      const bool many = entry.value->kind == Node::Kind::kList;
      for (const Entry& source : many ? entry.value->entries : std::vector{entry}) {
        if (source.value->kind != Node::Kind::kMapping) {
          fail(at, "<< merges something that has no keys", "give it the alias of a mapping");
        }
        merged.insert(merged.end(), source.value->entries.begin(), source.value->entries.end());
      }
    }
    for (Entry& entry : merged) {
      if (own.insert(entry.key).second) made.entries.push_back(std::move(entry));
    }
  }

  const std::string text_;
  const std::string& file_name_;
  yaml_parser_t parser_{};
  yaml_event_t event_{};
  std::map<std::string, Anchored> anchors_;
  std::size_t weight_ = 0;
  int deepest_ = 0;
};

}  // namespace

NodePointer parse(std::string_view text, const std::string& file_name) {
  if (text.size() > kLargestFile) {
    throw Error(Code::kInvalid, fmt::format("{} is larger than 1 MiB", printable(file_name)),
                "check that it is the right file");
  }
  return Parser(text, file_name).document();
}

}  // namespace gpuslice::yaml
