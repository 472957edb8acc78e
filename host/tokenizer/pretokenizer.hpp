// GPT-2's pre-tokenizer. BPE merges apply only within a pre-token, which is the first alternative that matches:
//
//   's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
//
// The matcher is handwritten because a regex engine is several times slower and cannot process invalid UTF-8.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace kiln {

enum class CharacterClass : std::uint8_t { other, letter, number, space };

/// The class and length of a UTF-8 character. A byte that starts no valid sequence is one character of class `other`.
struct Character {
  CharacterClass kind;
  unsigned byte_count;
};

Character classify_non_ascii_character(std::string_view text, size_t offset);

inline constexpr auto kAsciiClasses = [] {
  std::array<CharacterClass, 128> classes{};
  for (int i = 0; i < 26; ++i) classes['a' + i] = classes['A' + i] = CharacterClass::letter;
  for (int i = 0; i < 10; ++i) classes['0' + i] = CharacterClass::number;
  for (const char space : std::string_view(" \t\n\v\f\r")) classes[space] = CharacterClass::space;
  return classes;
}();

inline Character classify_character(std::string_view text, size_t offset) {
  const auto byte = static_cast<unsigned char>(text[offset]);
  return byte < 128 ? Character{kAsciiClasses[byte], 1} : classify_non_ascii_character(text, offset);
}

/// Skips ASCII letters 8 bytes at a time (SWAR), which avoids a branch misprediction at the end of most words.
inline size_t skip_ascii_letters(std::string_view text, size_t offset) {
  constexpr std::uint64_t kByteBroadcast = 0x0101010101010101;
  for (std::uint64_t bytes = 0; offset + sizeof bytes <= text.size(); offset += sizeof bytes) {
    std::memcpy(&bytes, text.data() + offset, sizeof bytes);
    const std::uint64_t lowercase = (bytes | kByteBroadcast * 0x20) & kByteBroadcast * 0x7f;
    const std::uint64_t at_least_a = lowercase + kByteBroadcast * (0x80 - 'a');
    const std::uint64_t above_z = lowercase + kByteBroadcast * (0x7f - 'z');
    const std::uint64_t non_letter_mask = (bytes | ~at_least_a | above_z) & kByteBroadcast * 0x80;
    if (non_letter_mask != 0) return offset + std::countr_zero(non_letter_mask) / 8;
  }
  return offset;
}

/// Returns the end offset of the pre-token that begins at `start`.
[[gnu::always_inline]] inline size_t find_pretoken_end(std::string_view text, size_t start) {
  if (text[start] == '\'') {
    for (const std::string_view contraction : {"s", "t", "re", "ve", "m", "ll", "d"}) {
      if (text.substr(start + 1).starts_with(contraction)) return start + 1 + contraction.size();
    }
  }
  size_t last_character_offset = start + static_cast<size_t>(text[start] == ' ' && start + 1 < text.size());
  const Character first_character = classify_character(text, last_character_offset);
  size_t end = last_character_offset + first_character.byte_count;
  if (first_character.kind == CharacterClass::letter) end = skip_ascii_letters(text, end);
  while (end < text.size()) {
    const Character next_character = classify_character(text, end);
    if (next_character.kind != first_character.kind)
      return first_character.kind == CharacterClass::space && last_character_offset > start ? last_character_offset
                                                                                            : end;
    last_character_offset = end;
    end += next_character.byte_count;
  }
  return text.size();
}

/// Returns the start offset of the UTF-8 character that contains the byte at `offset`.
size_t find_character_start(std::string_view text, size_t offset);

/// Returns the last offset at which `text` can be split without changing its pre-tokens, regardless of the text that
/// follows. Returns 0 if there is none.
size_t find_last_pretoken_boundary(std::string_view text);

}  // namespace kiln
