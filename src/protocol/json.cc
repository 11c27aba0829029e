#include "protocol/json.h"

#include <cmath>
#include <utility>

#include "base/text.h"
#include "protocol/schema.h"

namespace gpuslice::protocol {
namespace {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;  // for writing, so that keys keep the schema's order

template <typename T, template <typename...> typename Template>
inline constexpr bool kIs = false;
template <template <typename...> typename Template, typename... Parameters>
inline constexpr bool kIs<Template<Parameters...>, Template> = true;

[[noreturn]] void malformed(std::string_view why) {
  throw Error(Code::kInvalid, fmt::format("malformed JSON document: {}", printable(why)));
}

constexpr std::size_t kUsualMostMembers = 32;

template <typename T>
OrderedJson write(const T& value);

// An absent value is a missing key.
template <typename T>
void write_member(std::string_view name, const T& value, OrderedJson& out) {
  if constexpr (kIs<T, std::optional>) {
    if (value) write_member(name, *value, out);
  } else {
    out.emplace(std::string(name), write(value));
  }
}

template <typename T>
void write_members(const T& value, OrderedJson& out) {
  if constexpr (kIs<T, std::variant>) {
    std::visit(
        [&]<typename Message>(const Message& message) {
          write_member("type", kType<Message>, out);
          write_members(message, out);
        },
        value);
  } else if constexpr (kIs<T, std::map>) {
    for (const auto& [name, member] : value) write_member(name, member, out);
  } else {
    // An ordered object is a vector, which copies all that it holds whenever it grows.
    out.get_ref<OrderedJson::object_t&>().reserve(kUsualMostMembers);
    describe(const_cast<T&>(value),
             [&](std::string_view name, const auto& member) { write_member(name, member, out); });
  }
}

template <typename T>
OrderedJson write(const T& value) {
  if constexpr (std::is_convertible_v<T, std::string_view> || std::is_integral_v<T>) {
    return value;
  } else if constexpr (std::is_same_v<T, Mode> || std::is_same_v<T, Priority> ||
                       std::is_same_v<T, SliceState>) {
    return name_of(value);
  } else if constexpr (std::is_same_v<T, Packing>) {
    return value == Packing::kSpread ? "spread" : "pack";
  } else if constexpr (std::is_same_v<T, GpuUuid>) {
    return value.text;
  } else if constexpr (std::is_same_v<T, Milliseconds>) {
    return value.count();
  } else if constexpr (std::is_same_v<T, Percent>) {
    return write(value.compute / 100.0);
  } else if constexpr (std::is_same_v<T, Code>) {
    return static_cast<int>(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    // A whole number has always been written as 25, and some readers refuse 25.0 for an integer.
    const long long whole = std::llround(value);
    return static_cast<T>(whole) == value ? OrderedJson(whole) : OrderedJson(value);
  } else if constexpr (kIs<T, std::vector>) {
    OrderedJson out = OrderedJson::array();
    for (const auto& element : value) out.push_back(write(element));
    return out;
  } else {
    OrderedJson out = OrderedJson::object();
    write_members(value, out);
    return out;
  }
}

template <typename Integer>
Integer read_integer(const Json& json) {
  const bool fits =
      json.is_number_unsigned()
          ? std::in_range<Integer>(json.get<std::uint64_t>())
          : json.is_number_integer() && std::in_range<Integer>(json.get<std::int64_t>());
  if (!fits) malformed("expected an integer in range");
  return json.get<Integer>();
}

template <typename T>
void read(const Json& json, T& value);

template <typename... Messages>
void read_message(const Json& json, std::variant<Messages...>& message) {
  const auto type = json.at("type").get<std::string>();
  const bool known =
      ((type == kType<Messages> && (read(json, message.template emplace<Messages>()), true)) ||
       ...);
  if (!known) malformed("unknown type '" + type + "'");
}

template <typename T>
void read(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, Mode>) {
    const auto mode = mode_named(json.get<std::string>());
    if (!mode) malformed("unknown mode");
    value = *mode;
  } else if constexpr (std::is_same_v<T, Priority>) {
    const auto priority = priority_named(json.get<std::string>());
    if (!priority) malformed("unknown priority");
    value = *priority;
  } else if constexpr (std::is_same_v<T, SliceState>) {
    value = slice_state_named(json.get<std::string>());
  } else if constexpr (std::is_same_v<T, Packing>) {
    value = json.get<std::string>() == "spread" ? Packing::kSpread : Packing::kPack;
  } else if constexpr (std::is_same_v<T, GpuUuid>) {
    json.get_to(value.text);
  } else if constexpr (std::is_same_v<T, Milliseconds>) {
    value = Milliseconds(read_integer<Milliseconds::rep>(json));
  } else if constexpr (std::is_same_v<T, Percent>) {
    value.compute =
        static_cast<Compute>(std::lround(std::clamp(json.get<double>(), 0.0, 1e6) * 100));
  } else if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    value = read_integer<T>(json);
  } else if constexpr (kIs<T, std::optional>) {
    if (!json.is_null()) read(json, value.emplace());
  } else if constexpr (kIs<T, std::variant>) {
    read_message(json, value);
  } else if constexpr (kIs<T, std::vector>) {
    if (!json.is_array()) malformed("expected an array");
    value.reserve(json.size());
    for (const Json& element : json) read(element, value.emplace_back());
  } else if constexpr (kIs<T, std::map>) {
    if (!json.is_object()) malformed("expected an object");
    for (const auto& member : json.items()) read(member.value(), value[member.key()]);
  } else if constexpr (std::is_aggregate_v<T>) {
    if (!json.is_object()) malformed("expected an object");
    describe(value, [&](const char* name, auto& member) {
      if (const auto found = json.find(name); found != json.end()) read(*found, member);
    });
  } else {
    json.get_to(value);
  }
}

// The parser copies values recursively, so a line of brackets could overflow the stack.
void check_depth(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    depth += int(c == '[' || c == '{') - int(c == ']' || c == '}');
    if (depth > 16) malformed("nested too deeply");
  }
}

template <typename Document>
int version_of(const Document&) {
  return kVersion;
}
int version_of(const SliceRecord& record) {
  return record.suspension ? kSuspendedRecordVersion : kVersion;
}

template <typename Document>
constexpr int kLatestVersion =
    std::is_same_v<Document, SliceRecord> ? kSuspendedRecordVersion : kVersion;

}  // namespace

template <typename Document>
std::string encode(const Document& document) {
  OrderedJson out = OrderedJson::object();
  write_member("version", version_of(document), out);
  write_members(document, out);
  return out.dump(-1, ' ', false, OrderedJson::error_handler_t::replace) + '\n';
}

template <typename Document>
Document decode(std::string_view text) {
  if (std::is_same_v<Document, Call>) check_depth(text);  // The rest come from the agent.
  try {
    const Json json = Json::parse(text);
    if (const int version = read_integer<int>(json.at("version"));
        version < kVersion || version > kLatestVersion<Document>) {
      throw Error(
          Code::kInvalid,
          fmt::format("format version {} is not known to this gpuslice, which has version {}",
                      version, kLatestVersion<Document>),
          "use one release for gpuslice and gpusliced");
    }
    Document document;
    read(json, document);
    return document;
  } catch (const Json::exception& error) {
    malformed(error.what());
  }
}

std::string json_string(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

template std::string encode(const Call&);
template std::string encode(const Reply&);
template std::string encode(const Status&);
template std::string encode(const SliceRecord&);
template std::string encode(const DaemonRecord&);
template std::string encode(const HistoryRecord&);
template std::string encode(const QueueRecord&);
template std::string encode(const VacancyRecord&);
template std::string encode(const DrainRecord&);
template std::string encode(const UsageReport&);
template std::string encode(const BatchReport&);
template Call decode(std::string_view);
template Reply decode(std::string_view);
template SliceRecord decode(std::string_view);
template DaemonRecord decode(std::string_view);
template HistoryRecord decode(std::string_view);
template QueueRecord decode(std::string_view);
template VacancyRecord decode(std::string_view);
template DrainRecord decode(std::string_view);

}  // namespace gpuslice::protocol
