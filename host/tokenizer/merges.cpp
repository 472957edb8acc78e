#include "tokenizer/merges.hpp"

#include <algorithm>
#include <bit>

namespace kiln {
namespace {

constexpr int kRankBits = 64 - 2 * kTokenBits;
constexpr u64 kNoRank = (u64{1} << kRankBits) - 1;
constexpr u64 kEmptySlot = ~u64{0};  // its rank bits equal kNoRank

constexpr size_t kWindowBytes = 1024;
constexpr size_t kInitialOverlapBytes = 32;

u64 make_pair_key(i32 left, i32 right) { return static_cast<u64>(left) << kTokenBits | right; }

struct RankedPair {
  u32 rank, position;
};

/// Finds the minimum-rank pair of a short pre-token with a branchless scan of all pairs.
class LinearPairQueue {
 public:
  static constexpr u32 kCapacity = 16;

  LinearPairQueue() { keys_.fill(kNoRank * kCapacity); }

  void set_rank(u32 position, u32 rank) { keys_[position] = rank * kCapacity + position; }

  [[nodiscard]] RankedPair find_min() const {
    const auto find_min_of_four = [&](u32 i) {
      return std::min(std::min(keys_[i], keys_[i + 1]), std::min(keys_[i + 2], keys_[i + 3]));
    };
    const u32 key = std::min(std::min(find_min_of_four(0), find_min_of_four(4)),
                             std::min(find_min_of_four(8), find_min_of_four(12)));
    return {key / kCapacity, key % kCapacity};
  }

 private:
  std::array<u32, kCapacity> keys_;
};

/// A tournament tree: the leaves are the pairs, and each inner node stores the minimum of its two children.
class TournamentPairQueue {
 public:
  explicit TournamentPairQueue(size_t count)
      : leaf_count_(std::bit_ceil(count)), nodes_(2 * leaf_count_, kNoRank << 32) {}

  void set_rank(u32 position, u64 rank) {
    u64 key = rank << 32 | position;
    for (size_t node = leaf_count_ + position; node > 0; node /= 2) {
      nodes_[node] = key;
      key = std::min(key, nodes_[node ^ 1]);
    }
  }

  [[nodiscard]] RankedPair find_min() const { return {static_cast<u32>(nodes_[1] >> 32), static_cast<u32>(nodes_[1])}; }

 private:
  size_t leaf_count_;
  std::vector<u64> nodes_;
};

}  // namespace

/// A node of a doubly linked list of tokens, stored at the offset of the token's first byte.
struct MergeTable::Symbol {
  i32 token;
  u32 previous, next;
};

MergeTable::MergeTable(const Vocabulary& vocabulary, size_t capacity)
    : vocabulary_(vocabulary),
      slots_(std::bit_ceil(4 * capacity + 1), kEmptySlot),
      byte_ranks_(size_t{kByteValueCount} * kByteValueCount, kNoRank) {}

inline size_t MergeTable::find_slot(i32 left, i32 right) const {
  const u64 key = make_pair_key(left, right);
  for (size_t slot = (key * 0x9e3779b97f4a7c15) >> 40;; ++slot) {
    slot &= slots_.size() - 1;
    // Test for a match and for an empty slot with one branch, because which of the two occurs is unpredictable.
    if (std::min((slots_[slot] >> kRankBits) ^ key, ~slots_[slot]) == 0) return slot;
  }
}

void MergeTable::add_merge(const Merge& merge) {
  slots_[find_slot(merge.left, merge.right)] =
      make_pair_key(merge.left, merge.right) << kRankBits | merged_tokens_.size();
  const unsigned char left = vocabulary_.tokens[merge.left].back();
  const unsigned char right = vocabulary_.tokens[merge.right].front();
  mergeable_byte_pairs_.set(left << 8 | right);
  if (get_token_length(merge.result) == 2) byte_ranks_[left << 8 | right] = merged_tokens_.size();
  merged_tokens_.push_back(merge.result);
}

template <class PairQueue>
i32* MergeTable::apply_merges_with_queue(std::string_view pretoken, i32* output, Symbol* symbols,
                                         PairQueue& pairs) const {
  const auto count = static_cast<u32>(pretoken.size());
  const auto* const bytes = reinterpret_cast<const unsigned char*>(pretoken.data());
  for (u32 i = 0; i < count; ++i) {
    symbols[i] = {vocabulary_.byte_tokens[bytes[i]], i - 1, i + 1};
    if (i > 0) pairs.set_rank(i - 1, byte_ranks_[bytes[i - 1] << 8 | bytes[i]]);
  }
  const auto get_rank = [&](i32 left, i32 right) { return slots_[find_slot(left, right)] & kNoRank; };
  for (RankedPair best = pairs.find_min(); best.rank != kNoRank; best = pairs.find_min()) {
    Symbol& symbol = symbols[best.position];
    pairs.set_rank(symbol.next, kNoRank);
    symbol.token = merged_tokens_[best.rank];
    symbol.next = symbols[symbol.next].next;
    symbols[symbol.next].previous = best.position;
    pairs.set_rank(best.position, symbol.next == count ? kNoRank : get_rank(symbol.token, symbols[symbol.next].token));
    if (best.position > 0) pairs.set_rank(symbol.previous, get_rank(symbols[symbol.previous].token, symbol.token));
  }
  for (u32 position = 0; position < count; position = symbols[position].next) *output++ = symbols[position].token;
  return output;
}

i32* MergeTable::apply_merges_unwindowed(std::string_view pretoken, i32* output) const {
  if (pretoken.size() <= LinearPairQueue::kCapacity) {
    std::array<Symbol, LinearPairQueue::kCapacity + 1> symbols;
    LinearPairQueue pairs;
    return apply_merges_with_queue(pretoken, output, symbols.data(), pairs);
  }
  std::vector<Symbol> symbols(pretoken.size() + 1);
  TournamentPairQueue pairs(pretoken.size());
  return apply_merges_with_queue(pretoken, output, symbols.data(), pairs);
}

bool MergeTable::is_valid_token_pair(i32 left, i32 right) const {
  const std::string bytes = vocabulary_.tokens[left] + vocabulary_.tokens[right];
  std::vector<i32> tokens(bytes.size());
  return apply_merges_unwindowed(bytes, tokens.data()) == tokens.data() + 2 && tokens[0] == left;
}

// A token sequence is the BPE encoding of a pre-token if and only if every adjacent pair passes is_valid_token_pair. A
// long pre-token is therefore merged in windows that overlap the previous tokens; the overlap doubles until the pair at
// the window boundary passes that test.
i32* MergeTable::apply_merges(std::string_view pretoken, i32* output) const {
  i32* const output_begin = output;
  for (size_t window_offset = 0; window_offset < pretoken.size(); window_offset += kWindowBytes) {
    size_t start = window_offset;
    for (size_t overlap = kInitialOverlapBytes;; overlap *= 2) {
      while (output > output_begin && window_offset - start < overlap) start -= get_token_length(*--output);
      i32* const end = apply_merges_unwindowed(pretoken.substr(start, window_offset + kWindowBytes - start), output);
      if (output == output_begin || is_valid_token_pair(output[-1], output[0])) {
        output = end;
        break;
      }
    }
  }
  return output;
}

}  // namespace kiln
