// A byte-level BPE vocabulary and its file formats.
#pragma once

#include <array>
#include <map>

#include "abi/common.h"
#include "base/os/files.hpp"

namespace kiln {

constexpr int kByteValueCount = 256;
constexpr int kTokenBits = 21;
constexpr i64 kMaxVocabSize = i64{1} << kTokenBits;  // also the maximum number of merges
constexpr std::string_view kDefaultEosToken = "<|endoftext|>";

constexpr const char* kTokenizerFileName = "tokenizer.json";
constexpr const char* kTokenizerConfigFileName = "tokenizer_config.json";

struct Merge {
  i32 left, right, result;

  bool operator==(const Merge&) const = default;
};

struct Vocabulary {
  std::vector<std::string> tokens;  // the bytes of each token, indexed by id
  std::array<i32, kByteValueCount> byte_tokens{};
  std::vector<Merge> merges;                  // in rank order
  std::map<i32, std::string> special_tokens;  // id to content; never matched in input text
  i32 eos_id = -1;                            // -1 if there is no EOS token

  /// Returns the vocabulary of 256 tokens in which each id equals its byte value, with no merges or special tokens.
  static Vocabulary make_byte_vocabulary();

  bool operator==(const Vocabulary&) const = default;
};

/// Parses tokenizer.json. If `eos_token` is empty, "<|endoftext|>" and then "</s>" are tried.
Vocabulary parse_tokenizer_json(std::string_view text, const std::string& eos_token = {});

/// Parses llm.c's tokenizer file, which stores only the tokens. The merges are derived from the token order.
Vocabulary parse_llmc_tokenizer(std::string_view bytes);

/// `path` is a tokenizer.json, an llm.c tokenizer file, a vocab.json with merges.txt, or a tokenizer's directory.
Vocabulary read_vocabulary(const fs::path& path);

/// Writes tokenizer.json and tokenizer_config.json, which `transformers` can load.
void write_vocabulary(const Vocabulary& vocabulary, const fs::path& directory);

}  // namespace kiln
