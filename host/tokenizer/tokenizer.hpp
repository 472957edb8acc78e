#pragma once

#include <memory>

#include "abi/common.h"
#include "base/os/files.hpp"

namespace kiln {

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  [[nodiscard]] virtual std::string get_name() const = 0;
  [[nodiscard]] virtual i64 get_vocab_size() const = 0;

  /// Returns a fingerprint that is equal for tokenizers that produce the same ids, regardless of their source files.
  [[nodiscard]] virtual std::string get_fingerprint() const = 0;

  /// Returns the EOS token id, which separates documents and ends generation.
  [[nodiscard]] virtual i32 get_eos_id() const = 0;

  /// Returns the token id that is used in place of an empty prompt.
  [[nodiscard]] virtual i32 get_bos_id() const = 0;

  /// Encodes arbitrary bytes. Thread-safe. Special tokens in `text` are encoded as ordinary text.
  [[nodiscard]] virtual std::vector<i32> encode(std::string_view text) const = 0;

  /// Returns an offset near the end of `text` at which the two sides can be encoded independently, regardless of the
  /// text that follows. Returns 0 if there is none.
  [[nodiscard]] virtual size_t find_last_split_point(std::string_view text) const = 0;

  /// Returns the token's raw bytes, which may be an incomplete UTF-8 sequence.
  [[nodiscard]] virtual std::string decode(i32 token) const = 0;

  /// Writes tokenizer.json and tokenizer_config.json, which `transformers` can load.
  virtual void save(const fs::path& directory) const = 0;
};

/// Creates the tokenizer in which each token id equals its byte value.
std::shared_ptr<const Tokenizer> make_byte_tokenizer();

/// `name` is "bytes" or a path: tokenizer.json, vocab.json with merges.txt, their directory, or an llm.c tokenizer
/// file.
std::shared_ptr<const Tokenizer> load_tokenizer(const std::string& name);

}  // namespace kiln
