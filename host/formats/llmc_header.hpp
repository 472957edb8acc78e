// Every llm.c file starts with a header of 256 int32 values. The first is a magic number that identifies the file type.
#pragma once

#include "abi/common.h"
#include "base/os/files.hpp"

namespace kiln {

constexpr size_t kLlmcHeaderBytes = 256 * sizeof(i32);

enum class LlmcKind : i32 {
  model = 20240326,
  debug_state = 20240327,
  tokenizer = 20240328,
  uint16_shard = 20240520,
  multiple_choice = 20240522,
  optimizer_state = 20240527,
  uint32_shard = 20240801,
  llama_model = 20240803,
};

/// Reads the magic number. For a file that is not an llm.c file, the result matches no enumerator.
inline LlmcKind read_llmc_kind(std::string_view file) { return read_value<LlmcKind>(file, 0); }

/// Returns a description of `kind` for messages, or null if `kind` is unknown.
constexpr const char* get_name(LlmcKind kind) {
  switch (kind) {
    case LlmcKind::model:
      return "GPT-2 model";
    case LlmcKind::debug_state:
      return "debug state";
    case LlmcKind::tokenizer:
      return "tokenizer";
    case LlmcKind::uint16_shard:
    case LlmcKind::uint32_shard:
      return "token shard";
    case LlmcKind::multiple_choice:
      return "multiple-choice file";
    case LlmcKind::optimizer_state:
      return "optimizer state";
    case LlmcKind::llama_model:
      return "Llama 3 model";
  }
  return nullptr;
}

inline bool is_llmc_file(std::string_view file) { return get_name(read_llmc_kind(file)) != nullptr; }

}  // namespace kiln
