// Multiple-choice datasets: HellaSwag's JSON Lines format and llm.c's binary format.
#pragma once

#include "tokenizer/tokenizer.hpp"

namespace kiln {

/// A context and at least two endings; `label` is the index of the correct one. No token list is empty.
struct MultipleChoiceExample {
  std::vector<i32> context;
  std::vector<std::vector<i32>> endings;
  i64 label = 0;
};

/// Parses lines with the keys `ctx`, `endings` and `label`. Each ending is encoded with a leading space.
std::vector<MultipleChoiceExample> parse_multiple_choice_jsonl(std::string_view file, const Tokenizer& tokenizer);

std::vector<MultipleChoiceExample> parse_llmc_multiple_choice(std::string_view file);

/// Returns whether the start of the file matches either format.
bool is_multiple_choice_file(const fs::path& path);

/// Reads either format, optionally compressed. `tokenizer` is required only for JSON Lines.
std::vector<MultipleChoiceExample> read_multiple_choice_examples(const fs::path& path, const Tokenizer* tokenizer);

}  // namespace kiln
