#pragma once

#include "tokenizer/tokenizer.hpp"
#include "tokenizer/vocabulary.hpp"

namespace kiln {

/// Creates a GPT-2 byte-level BPE tokenizer for `vocabulary`. Throws if it has no EOS token.
std::shared_ptr<const Tokenizer> make_bpe_tokenizer(std::string name, Vocabulary vocabulary);

}  // namespace kiln
