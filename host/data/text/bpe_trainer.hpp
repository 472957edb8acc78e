#pragma once

#include "data/data_settings.hpp"
#include "tokenizer/vocabulary.hpp"

namespace kiln {

constexpr i64 kMinVocabSize = kByteValueCount + 1;

/// Trains a BPE vocabulary of `vocab_size` tokens: the 256 bytes, then one token per merge of the most frequent
/// adjacent pair, then the EOS token.
Vocabulary train_bpe_vocabulary(const std::vector<fs::path>& files, const DataSettings& settings, i64 vocab_size);

}  // namespace kiln
