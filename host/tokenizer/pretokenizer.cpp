#include "tokenizer/pretokenizer.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace kiln {
namespace {

constexpr char32_t kClassifiedCodePointLimit = 0x40000;  // higher planes contain no letters, numbers or whitespace
constexpr size_t kMaxUtf8Bytes = 4;

struct CodePointRange {
  char32_t first, last;
};

/// The non-ASCII code points with the Unicode White_Space property. PCRE2's \s would also match U+180E.
constexpr CodePointRange kSpaces[] = {{0x85, 0x85},     {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
                                      {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}};

/// Letters and numbers added in Unicode 15 and 16. tiktoken classifies them, but many systems' PCRE2 does not.
constexpr CodePointRange kUnicode15And16Letters[] = {
    {0x1c89, 0x1c8a},   {0xa7cb, 0xa7cd},   {0xa7da, 0xa7dc},   {0x105c0, 0x105f3}, {0x10d4a, 0x10d65},
    {0x10d6f, 0x10d85}, {0x10ec2, 0x10ec4}, {0x1123f, 0x11240}, {0x11380, 0x11389}, {0x1138b, 0x1138b},
    {0x1138e, 0x1138e}, {0x11390, 0x113b5}, {0x113b7, 0x113b7}, {0x113d1, 0x113d1}, {0x113d3, 0x113d3},
    {0x11bc0, 0x11be0}, {0x11f02, 0x11f02}, {0x11f04, 0x11f10}, {0x11f12, 0x11f33}, {0x1342f, 0x1342f},
    {0x13441, 0x13446}, {0x13460, 0x143fa}, {0x16100, 0x1611d}, {0x16d40, 0x16d6c}, {0x18cff, 0x18cff},
    {0x1b132, 0x1b132}, {0x1b155, 0x1b155}, {0x1df25, 0x1df2a}, {0x1e030, 0x1e06d}, {0x1e4d0, 0x1e4eb},
    {0x1e5d0, 0x1e5ed}, {0x1e5f0, 0x1e5f0}, {0x2b739, 0x2b739}, {0x2ebf0, 0x2ee5d}, {0x31350, 0x323af}};
constexpr CodePointRange kUnicode15And16Numbers[] = {
    {0x10d40, 0x10d49}, {0x116d0, 0x116e3}, {0x11bf0, 0x11bf9}, {0x11f50, 0x11f59}, {0x16130, 0x16139},
    {0x16d70, 0x16d79}, {0x1ccf0, 0x1ccf9}, {0x1d2c0, 0x1d2d3}, {0x1e4f0, 0x1e4f9}, {0x1e5f1, 0x1e5fa}};

bool is_surrogate(char32_t code_point) { return code_point >= 0xd800 && code_point < 0xe000; }
bool is_continuation_byte(char byte) { return (byte & 0xc0) == 0x80; }

/// The character class of every code point, computed once from PCRE2's Unicode tables.
class CharacterClassTable {
 public:
  CharacterClassTable() : classes_(kClassifiedCodePointLimit) {
    std::string all_characters;
    for (char32_t code_point = 0x80; code_point < kClassifiedCodePointLimit; ++code_point) {
      if (!is_surrogate(code_point)) append_utf8(all_characters, code_point);
    }
    set_matches_class(all_characters, "\\p{L}+", CharacterClass::letter);
    set_matches_class(all_characters, "\\p{N}+", CharacterClass::number);
    for (const CodePointRange& range : kUnicode15And16Letters) set_range_class(range, CharacterClass::letter);
    for (const CodePointRange& range : kUnicode15And16Numbers) set_range_class(range, CharacterClass::number);
    for (const CodePointRange& range : kSpaces) set_range_class(range, CharacterClass::space);
  }

  [[nodiscard]] CharacterClass get_class(char32_t code_point) const {
    return code_point < kClassifiedCodePointLimit ? classes_[code_point] : CharacterClass::other;
  }

  /// Decodes a complete UTF-8 sequence of 2 to 4 bytes.
  static char32_t decode_utf8(std::string_view bytes) {
    char32_t code_point = bytes[0] & (0x7f >> bytes.size());
    for (const char byte : bytes.substr(1)) code_point = (code_point << 6) | (byte & 0x3f);
    return code_point;
  }

  static unsigned get_utf8_length(char32_t code_point) {
    return 1 + (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
  }

 private:
  static void append_utf8(std::string& text, char32_t code_point) {
    int continuation_count = static_cast<int>(get_utf8_length(code_point)) - 1;
    text += static_cast<char>((0xff80 >> continuation_count) | (code_point >> (6 * continuation_count)));
    while (continuation_count-- > 0)
      text += static_cast<char>(0x80 | ((code_point >> (6 * continuation_count)) & 0x3f));
  }

  void set_range_class(CodePointRange range, CharacterClass kind) {
    std::fill(classes_.begin() + range.first, classes_.begin() + range.last + 1, kind);
  }

  void set_matches_class(std::string_view all_characters, const char* pattern, CharacterClass kind) {
    int error = 0;
    size_t error_offset = 0;
    const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> compiled(
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern), PCRE2_ZERO_TERMINATED, PCRE2_UTF, &error, &error_offset,
                      nullptr),
        pcre2_code_free);
    if (!compiled) throw_runtime_error("PCRE2 cannot compile {}: error {}", pattern, error);
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                    pcre2_match_data_free);
    const size_t* const match_offsets = pcre2_get_ovector_pointer(match.get());
    for (size_t offset = 0; pcre2_match(compiled.get(), reinterpret_cast<PCRE2_SPTR>(all_characters.data()),
                                        all_characters.size(), offset, PCRE2_NO_UTF_CHECK, match.get(), nullptr) > 0;) {
      for (offset = match_offsets[0]; offset < match_offsets[1];) {
        const size_t byte_count = std::countl_one(static_cast<unsigned char>(all_characters[offset]));
        classes_[decode_utf8(all_characters.substr(offset, byte_count))] = kind;
        offset += byte_count;
      }
    }
  }

  std::vector<CharacterClass> classes_;
};

}  // namespace

Character classify_non_ascii_character(std::string_view text, size_t offset) {
  static const CharacterClassTable classes;
  constexpr Character kInvalidByte{CharacterClass::other, 1};
  const unsigned byte_count = std::countl_one(static_cast<unsigned char>(text[offset]));
  if (byte_count < 2 || byte_count > kMaxUtf8Bytes || offset + byte_count > text.size()) return kInvalidByte;
  const std::string_view sequence(text.data() + offset, byte_count);
  for (const char byte : sequence.substr(1)) {
    if (!is_continuation_byte(byte)) return kInvalidByte;
  }
  const char32_t code_point = CharacterClassTable::decode_utf8(sequence);
  return CharacterClassTable::get_utf8_length(code_point) == byte_count
             ? Character{classes.get_class(code_point), byte_count}
             : kInvalidByte;
}

size_t find_character_start(std::string_view text, size_t offset) {
  for (size_t distance = 0; distance < kMaxUtf8Bytes && distance <= offset; ++distance) {
    if (!is_continuation_byte(text[offset - distance]))
      return classify_character(text, offset - distance).byte_count > distance ? offset - distance : offset;
  }
  return offset;
}

size_t find_last_pretoken_boundary(std::string_view text) {
  if (text.size() <= kMaxUtf8Bytes) return 0;
  // Skip the last bytes, which may be an incomplete character. Do not split after whitespace or between an apostrophe
  // and a letter, because both can belong to the following pre-token.
  for (size_t split_point = find_character_start(text, text.size() - kMaxUtf8Bytes); split_point > 0;) {
    const size_t previous_offset = find_character_start(text, split_point - 1);
    const CharacterClass kind = classify_character(text, previous_offset).kind;
    const CharacterClass next_kind = classify_character(text, split_point).kind;
    const bool may_be_contraction = text[previous_offset] == '\'' && next_kind == CharacterClass::letter;
    if (kind != next_kind && kind != CharacterClass::space && !may_be_contraction) return split_point;
    split_point = previous_offset;
  }
  return 0;
}

}  // namespace kiln
