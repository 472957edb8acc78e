#include "tokenizer/tokenizer.hpp"

#include "base/error.hpp"
#include "hub/hub.hpp"
#include "tokenizer/bpe.hpp"

namespace kiln {
namespace {

class ByteTokenizer final : public Tokenizer {
 public:
  [[nodiscard]] std::string get_name() const override { return "bytes"; }
  [[nodiscard]] i64 get_vocab_size() const override { return kByteValueCount; }
  [[nodiscard]] std::string get_fingerprint() const override { return get_name(); }
  [[nodiscard]] i32 get_eos_id() const override { return 0; }

  /// A newline, because a model trained on a single document has never seen the EOS byte.
  [[nodiscard]] i32 get_bos_id() const override { return '\n'; }

  [[nodiscard]] std::vector<i32> encode(std::string_view text) const override {
    const auto* const bytes = reinterpret_cast<const unsigned char*>(text.data());
    return {bytes, bytes + text.size()};
  }

  [[nodiscard]] std::string decode(i32 token) const override { return {static_cast<char>(token)}; }

  [[nodiscard]] size_t find_last_split_point(std::string_view text) const override { return text.size(); }

  void save(const fs::path& directory) const override {
    write_vocabulary(Vocabulary::make_byte_vocabulary(), directory);
  }
};

}  // namespace

std::shared_ptr<const Tokenizer> make_byte_tokenizer() { return std::make_shared<ByteTokenizer>(); }

std::shared_ptr<const Tokenizer> load_tokenizer(const std::string& name) {
  if (name == "bytes") return make_byte_tokenizer();
  if (!fs::exists(name))
    throw_invalid_input("the tokenizer {} does not exist; specify a file, a directory, bytes or gpt2", name);
  Vocabulary vocabulary = read_vocabulary(name);
  if (vocabulary == Vocabulary::make_byte_vocabulary()) return make_byte_tokenizer();
  return make_bpe_tokenizer(get_display_name(name), std::move(vocabulary));
}

}  // namespace kiln
