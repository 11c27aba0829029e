#include "base/utf8.h"

#include <utf8proc.h>

#include <algorithm>

namespace gpuslice {
namespace {

constexpr utf8proc_category_t kControlsAndBreaks[] = {UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_ZL,
                                                      UTF8PROC_CATEGORY_ZP};
constexpr utf8proc_bidi_class_t kChangesOfDirection[] = {
    UTF8PROC_BIDI_CLASS_LRE, UTF8PROC_BIDI_CLASS_RLE, UTF8PROC_BIDI_CLASS_LRO,
    UTF8PROC_BIDI_CLASS_RLO, UTF8PROC_BIDI_CLASS_PDF, UTF8PROC_BIDI_CLASS_LRI,
    UTF8PROC_BIDI_CLASS_RLI, UTF8PROC_BIDI_CLASS_FSI, UTF8PROC_BIDI_CLASS_PDI};

std::string_view start_within(std::string_view text, std::size_t Character::*measure,
                              std::size_t most) {
  std::size_t end = 0;
  while (end < text.size()) {
    const Character next = first_character(text.substr(end));
    if (next.*measure > most) break;
    most -= next.*measure;
    end += next.size;
  }
  return text.substr(0, end);
}

}  // namespace

Character first_character(std::string_view text) {
  utf8proc_int32_t point = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(
      reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &point);
  if (size <= 0) return {.size = 1, .columns = 1, .is_printable = false};
  const utf8proc_property_t& is = *utf8proc_get_property(point);
  return {.size = static_cast<std::size_t>(size),
          .columns = is.charwidth,
          .is_printable = std::ranges::count(kControlsAndBreaks, is.category) == 0 &&
                          std::ranges::count(kChangesOfDirection, is.bidi_class) == 0};
}

std::size_t display_width(std::string_view text) {
  std::size_t columns = 0;
  while (!text.empty()) {
    const Character next = first_character(text);
    columns += next.columns;
    text.remove_prefix(next.size);
  }
  return columns;
}

std::string_view first_bytes(std::string_view text, std::size_t most) {
  return start_within(text, &Character::size, most);
}

std::string_view first_columns(std::string_view text, std::size_t most) {
  return start_within(text, &Character::columns, most);
}

std::string abbreviate(std::string_view text, std::size_t most) {
  constexpr std::string_view kMark = "...";
  if (text.size() <= most) return std::string(text);
  return std::string(first_bytes(text, most - kMark.size())).append(kMark);
}

}  // namespace gpuslice
