#include "tokenizer/vocabulary.hpp"

#include <unordered_map>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "formats/llmc_header.hpp"
#include "tokenizer/merges.hpp"

namespace kiln {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 27;

/// GPT-2's bytes_to_unicode mapping, used by tokenizer files: a printable byte maps to the same code point, and each
/// other byte to the next unused code point from U+0100.
class ByteLevelAlphabet {
 public:
  ByteLevelAlphabet() {
    code_point_to_byte_.fill(-1);
    int next_code_point = kByteValueCount;
    for (int byte = 0; byte < kByteValueCount; ++byte) {
      const bool is_printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      const int code_point = is_printable ? byte : next_code_point++;
      code_point_to_byte_[code_point] = byte;
      byte_to_character_[byte] = code_point < 128 ? std::string{static_cast<char>(code_point)}
                                                  : std::string{static_cast<char>(0xc0 | code_point >> 6),
                                                                static_cast<char>(0x80 | code_point % 64)};
    }
  }

  [[nodiscard]] std::string bytes_to_unicode(std::string_view bytes) const {
    std::string name;
    for (const unsigned char byte : bytes) name += byte_to_character_[byte];
    return name;
  }

  /// Returns nullopt if `name` contains a character outside the alphabet.
  [[nodiscard]] std::optional<std::string> unicode_to_bytes(std::string_view name) const {
    std::string bytes;
    for (size_t i = 0; i < name.size(); ++i) {
      size_t code_point = static_cast<unsigned char>(name[i]);
      if (code_point >= 0xe0 || (code_point >= 0x80 && i + 1 == name.size())) return std::nullopt;
      if (code_point >= 0x80) code_point = (code_point % 32) << 6 | (name[++i] & 0x3f);
      if (code_point_to_byte_[code_point] < 0) return std::nullopt;
      bytes += static_cast<char>(code_point_to_byte_[code_point]);
    }
    return bytes;
  }

 private:
  std::array<std::string, kByteValueCount> byte_to_character_;
  std::array<int, 0x800> code_point_to_byte_{};
};

const ByteLevelAlphabet& get_alphabet() {
  static const ByteLevelAlphabet instance;
  return instance;
}

/// Returns `object[key]`, or JSON null if `object` is not an object or has no such key.
const Json& get_member(const Json& object, const char* key) {
  static const Json null;
  return object.contains(key) ? object[key] : null;
}

/// Builds a Vocabulary from token and merge strings, and validates their consistency.
class VocabularyBuilder {
 public:
  VocabularyBuilder(const Json& vocab, const Json& added_tokens) {
    if (!vocab.is_object())
      throw_invalid_input("the vocabulary is {}; expected a JSON object that maps tokens to ids",
                          format_json_value(vocab));
    if (!added_tokens.is_null() && !added_tokens.is_array())
      throw_invalid_input("added_tokens is {}; expected a list", format_json_value(added_tokens));
    entry_count_ = vocab.size() + added_tokens.size();
    if (entry_count_ > kMaxVocabSize)
      throw_invalid_input("the vocabulary has {} tokens, which exceeds the limit of {}", entry_count_, kMaxVocabSize);
    token_to_id_.reserve(entry_count_);
    for (const auto& [name, id] : vocab.get_ref<const Json::object_t&>()) add_token(name, id);
    for (const Json& token : added_tokens) add_special_token(token);
    if (token_to_id_.size() != vocabulary_.tokens.size())
      throw_invalid_input("token ids are not contiguous: {} tokens have ids up to {}", token_to_id_.size(),
                          vocabulary_.tokens.size() - 1);
    for (int byte = 0; byte < kByteValueCount; ++byte) {
      const auto it = token_to_id_.find(get_alphabet().bytes_to_unicode(std::string{static_cast<char>(byte)}));
      if (it == token_to_id_.end())
        throw_invalid_input("the vocabulary has no token for the byte {}; byte-level BPE requires all 256", byte);
      vocabulary_.byte_tokens[byte] = it->second;
    }
  }

  void add_merge(const std::string& left, const std::string& right) {
    if (vocabulary_.merges.size() == kMaxVocabSize)
      throw_invalid_input("the tokenizer exceeds the limit of {} merges", kMaxVocabSize);
    const auto get_byte_level_token_id = [&](const std::string& name) {
      if (!get_alphabet().unicode_to_bytes(name))
        throw_invalid_input("the merge of {} and {} has characters outside the byte-level alphabet",
                            format_json_value(left), format_json_value(right));
      return get_token_id(name);
    };
    vocabulary_.merges.push_back(
        {get_byte_level_token_id(left), get_byte_level_token_id(right), get_byte_level_token_id(left + right)});
  }

  void add_merge(std::string_view line) {
    const size_t space = line.find(' ');
    if (space == std::string_view::npos)
      throw_invalid_input("the merge {} is not two space-separated tokens", format_json_value(line));
    add_merge(std::string(line.substr(0, space)), std::string(line.substr(space + 1)));
  }

  Vocabulary build(std::string eos_token) {
    for (const std::string_view candidate : {kDefaultEosToken, std::string_view("</s>")}) {
      if (eos_token.empty() && token_to_id_.contains(std::string(candidate))) eos_token = candidate;
    }
    if (!eos_token.empty()) {
      vocabulary_.eos_id = get_token_id(eos_token);
      vocabulary_.special_tokens[vocabulary_.eos_id] = eos_token;
    }
    return std::move(vocabulary_);
  }

 private:
  i32 add_token(const std::string& name, const Json& id) {
    if (name.empty() || !id.is_number_unsigned() || id.get<u64>() >= entry_count_) {
      throw_invalid_input("the token {} has the id {}; expected a non-empty token with an id below {}",
                          format_json_value(name), format_json_value(id), entry_count_);
    }
    const auto index = id.get<i32>();
    const auto [entry, is_new] = token_to_id_.emplace(name, index);
    if (entry->second != index)
      throw_invalid_input("the token {} has two ids, {} and {}", format_json_value(name), entry->second, index);
    if (!is_new) return index;
    if (index >= std::ssize(vocabulary_.tokens)) vocabulary_.tokens.resize(index + 1);
    if (!vocabulary_.tokens[index].empty()) throw_invalid_input("two tokens have the id {}", index);
    const std::optional<std::string> bytes = get_alphabet().unicode_to_bytes(name);
    vocabulary_.tokens[index] = bytes.value_or(name);
    if (!bytes) vocabulary_.special_tokens[index] = name;
    return index;
  }

  void add_special_token(const Json& token) {
    const Json& content = get_member(token, "content");
    if (!content.is_string()) throw_invalid_input("the added token {} has no content", format_json_value(token));
    const auto& name = content.get_ref<const std::string&>();
    // Special tokens are never matched in input text, so their matching options have no effect.
    if (get_member(token, "special") != true && name != kDefaultEosToken) {
      throw_invalid_input("the added token {} is not special; kiln supports only special added tokens",
                          format_json_value(content));
    }
    vocabulary_.special_tokens[add_token(name, get_member(token, "id"))] = name;
  }

  [[nodiscard]] i32 get_token_id(const std::string& name) const {
    const auto it = token_to_id_.find(name);
    if (it == token_to_id_.end()) throw_invalid_input("the token {} is not in the vocabulary", format_json_value(name));
    return it->second;
  }

  size_t entry_count_;
  std::unordered_map<std::string, i32> token_to_id_;
  Vocabulary vocabulary_;
};

/// Rejects settings that would produce different ids from GPT-2's byte-level BPE.
void validate_tokenizer_json(const Json& file) {
  const auto check_setting = [](const Json& parent, const char* key_prefix, const char* key, const Json& expected) {
    const Json& value = get_member(parent, key);
    if (!value.is_null() && value != expected) {
      throw_invalid_input("{}{} is {}; kiln supports only GPT-2's byte-level BPE, which requires {}", key_prefix, key,
                          format_json_value(value), format_json_value(expected));
    }
  };
  const Json& model = get_member(file, "model");
  const Json& pre_tokenizer = get_member(file, "pre_tokenizer");
  if (model.is_null()) throw_invalid_input("not a tokenizer.json: missing the key \"model\"");
  check_setting(model, "model.", "type", "BPE");
  check_setting(file, "", "normalizer", nullptr);
  if (get_member(pre_tokenizer, "type") != "ByteLevel")
    throw_invalid_input("pre_tokenizer is {}; kiln supports only ByteLevel", format_json_value(pre_tokenizer));
  check_setting(pre_tokenizer, "pre_tokenizer.", "add_prefix_space", false);
  if (!get_member(model, "merges").empty()) check_setting(pre_tokenizer, "pre_tokenizer.", "use_regex", true);
  check_setting(model, "model.", "dropout", 0);
  for (const char* key : {"ignore_merges", "byte_fallback"}) check_setting(model, "model.", key, false);
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) check_setting(model, "model.", key, "");
}

Vocabulary parse_merges_txt(VocabularyBuilder builder, std::string_view merges, const std::string& eos_token) {
  with_error_context("merges.txt", [&] { reject_utf16(merges); });
  merges = remove_byte_order_mark(merges);
  for (i64 line_number = 1; !merges.empty(); ++line_number) {
    std::string_view line = consume_line(merges);
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (line.empty() || line.starts_with("#version")) continue;
    with_error_context(fmt::format("line {} of merges.txt", line_number), [&] { builder.add_merge(line); });
  }
  Vocabulary vocabulary = builder.build(eos_token);
  // Every token is a byte, a merge result or a special token, but these files do not mark all special tokens.
  constexpr size_t kMaxUnmarkedSpecialTokens = 100;
  if (vocabulary.tokens.size() >
      kByteValueCount + vocabulary.merges.size() + vocabulary.special_tokens.size() + kMaxUnmarkedSpecialTokens) {
    throw_invalid_input(
        "the vocabulary has {} tokens, but merges.txt has only {} merges; it is truncated or from a different "
        "tokenizer",
        vocabulary.tokens.size(), vocabulary.merges.size());
  }
  return vocabulary;
}

/// Returns the eos_token set by the tokenizer config files in `directory`, or an empty string.
std::string read_eos_token(const fs::path& directory) {
  std::string name;
  for (const char* file : {"special_tokens_map.json", kTokenizerConfigFileName}) {
    if (!fs::exists(directory / file)) continue;
    const Json config = read_json_object(directory / file);
    if (get_member(config, "add_prefix_space") == true) {
      throw_invalid_input(
          "{}: add_prefix_space is true; kiln supports only GPT-2's byte-level BPE, which requires false",
          (directory / file).string());
    }
    const Json& token = get_member(config, "eos_token");
    const Json& content = token.is_object() ? get_member(token, "content") : token;
    if (content.is_string()) name = content;
  }
  return name;
}

Vocabulary read_vocab_and_merges(const fs::path& directory) {
  Json added_tokens = Json::array();
  if (fs::exists(directory / "added_tokens.json")) {
    const Json ids = read_json_object(directory / "added_tokens.json");
    for (const auto& item : ids.items())
      added_tokens.push_back({{"content", item.key()}, {"id", item.value()}, {"special", true}});
  }
  const Json vocab = read_json_object(directory / "vocab.json", kMaxFileBytes);
  const std::string merges = read_file(directory / "merges.txt", kMaxFileBytes);
  const std::string eos_token = read_eos_token(directory);
  return with_error_context((directory / "vocab.json").string(), [&] {
    return parse_merges_txt(VocabularyBuilder(vocab, added_tokens), merges, eos_token);
  });
}

/// Derives the merges from the token order. With the merges of all earlier tokens, each token's bytes must encode to
/// exactly two tokens, which form its merge.
void derive_merges(Vocabulary& vocabulary) {
  MergeTable merges(vocabulary, vocabulary.tokens.size());
  std::array<i32, kByteValueCount> encoded_tokens{};
  for (i32 id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string& bytes = vocabulary.tokens[id];
    if (bytes.size() == 1 || id == vocabulary.eos_id) continue;
    if (merges.apply_merges(bytes, encoded_tokens.data()) != encoded_tokens.data() + 2) {
      throw_invalid_input("the token {} is not a merge of two earlier tokens; use the model's tokenizer.json instead",
                          id);
    }
    merges.add_merge(vocabulary.merges.emplace_back(Merge{encoded_tokens[0], encoded_tokens[1], id}));
  }
}

}  // namespace

Vocabulary Vocabulary::make_byte_vocabulary() {
  Vocabulary vocabulary;
  for (int byte = 0; byte < kByteValueCount; ++byte) {
    vocabulary.tokens.emplace_back(1, static_cast<char>(byte));
    vocabulary.byte_tokens[byte] = byte;
  }
  return vocabulary;
}

Vocabulary parse_tokenizer_json(std::string_view text, const std::string& eos_token) {
  const Json file = parse_json_object(text);
  validate_tokenizer_json(file);
  VocabularyBuilder builder(get_member(file["model"], "vocab"), get_member(file, "added_tokens"));
  const Json& merges = get_member(file["model"], "merges");
  if (!merges.is_array()) throw_invalid_input("model.merges is {}; expected a list", format_json_value(merges));
  for (const Json& merge : merges) {
    if (merge.is_string()) {
      builder.add_merge(merge.get_ref<const std::string&>());
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      builder.add_merge(merge[0], merge[1]);
    } else {
      throw_invalid_input("the merge {} is not two tokens", format_json_value(merge));
    }
  }
  return builder.build(eos_token);
}

Vocabulary parse_llmc_tokenizer(std::string_view bytes) {
  if (bytes.size() < kLlmcHeaderBytes || read_llmc_kind(bytes) != LlmcKind::tokenizer) {
    throw_invalid_input("missing the {}-byte llm.c tokenizer header", kLlmcHeaderBytes);
  }
  const auto version = read_value<i32>(bytes, 4);
  if (version != 1 && version != 2) throw_invalid_input("unsupported tokenizer version {}; expected 1 or 2", version);
  const i64 token_count = read_value<u32>(bytes, 8);
  const i64 eos_id = version == 1 ? 50256 : read_value<u32>(bytes, 12);
  bytes.remove_prefix(kLlmcHeaderBytes);
  if (token_count > kMaxVocabSize)
    throw_invalid_input("the vocabulary has {} tokens, which exceeds the limit of {}", token_count, kMaxVocabSize);
  if (2 * token_count > std::ssize(bytes))
    throw_invalid_input("the header declares {} tokens, but only {} bytes follow", token_count, bytes.size());
  if (eos_id >= token_count)
    throw_invalid_input("the EOS token id is {}, but the vocabulary has only {} tokens", eos_id, token_count);

  Vocabulary vocabulary{.eos_id = static_cast<i32>(eos_id)};
  vocabulary.special_tokens[vocabulary.eos_id] = kDefaultEosToken;
  vocabulary.byte_tokens.fill(-1);
  for (i32 id = 0; id < token_count; ++id) {
    const size_t length = read_value<unsigned char>(bytes, 0);
    if (length == 0 || length >= bytes.size()) throw_invalid_input("the token {} is empty or truncated", id);
    vocabulary.tokens.emplace_back(id == eos_id ? kDefaultEosToken : bytes.substr(1, length));
    if (length == 1 && id != eos_id) {
      i32& byte_token = vocabulary.byte_tokens[read_value<unsigned char>(bytes, 1)];
      if (byte_token >= 0) throw_invalid_input("the tokens {} and {} are duplicates", byte_token, id);
      byte_token = id;
    }
    bytes.remove_prefix(1 + length);
  }
  if (!bytes.empty()) throw_invalid_input("{} trailing bytes after the last token", bytes.size());
  for (int byte = 0; byte < kByteValueCount; ++byte) {
    if (vocabulary.byte_tokens[byte] < 0) throw_invalid_input("the vocabulary has no token for the byte {}", byte);
  }
  derive_merges(vocabulary);
  return vocabulary;
}

Vocabulary read_vocabulary(const fs::path& path) {
  if (fs::is_directory(path)) {
    for (const char* name : {kTokenizerFileName, "vocab.json", "model/tokenizer.json"}) {
      if (fs::exists(path / name)) return read_vocabulary(path / name);
    }
    throw_invalid_input("{} contains no tokenizer: expected tokenizer.json, or vocab.json and merges.txt",
                        path.string());
  }
  if (path.filename() == "vocab.json" || path.filename() == "merges.txt")
    return read_vocab_and_merges(path.parent_path());
  const std::string bytes = read_file(path, kMaxFileBytes);
  if (read_llmc_kind(bytes) == LlmcKind::tokenizer || path.extension() == ".bin") {
    return with_error_context(path.string(), [&] { return parse_llmc_tokenizer(bytes); });
  }
  const std::string eos_token = read_eos_token(path.parent_path());
  return with_error_context(path.string(), [&] { return parse_tokenizer_json(bytes, eos_token); });
}

void write_vocabulary(const Vocabulary& vocabulary, const fs::path& directory) {
  const auto get_token_string = [&](i32 id) {
    return vocabulary.special_tokens.contains(id) ? vocabulary.special_tokens.at(id)
                                                  : get_alphabet().bytes_to_unicode(vocabulary.tokens[id]);
  };
  Json model = {{"type", "BPE"}, {"vocab", Json::object()}, {"merges", Json::array()}};
  for (i32 id = 0; id < std::ssize(vocabulary.tokens); ++id) model["vocab"][get_token_string(id)] = id;
  for (const Merge& merge : vocabulary.merges)
    model["merges"].push_back(get_token_string(merge.left) + ' ' + get_token_string(merge.right));
  Json added_tokens = Json::array();
  for (const auto& [id, name] : vocabulary.special_tokens) {
    added_tokens.push_back({{"id", id},
                            {"content", name},
                            {"special", true},
                            {"normalized", false},
                            {"single_word", false},
                            {"lstrip", false},
                            {"rstrip", false}});
  }
  const Json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", false},
                           {"use_regex", !vocabulary.merges.empty()}};
  const Json file = {{"version", "1.0"},          {"added_tokens", added_tokens},
                     {"normalizer", nullptr},     {"pre_tokenizer", byte_level},
                     {"post_processor", nullptr}, {"decoder", byte_level},
                     {"model", std::move(model)}};
  // Use dump() directly: converting to OrderedJson would take time quadratic in the vocabulary size.
  write_file(directory / kTokenizerFileName, file.dump(1) + '\n');

  OrderedJson config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                        {"model_input_names", {"input_ids", "attention_mask"}},
                        {"clean_up_tokenization_spaces", false}};
  if (vocabulary.eos_id >= 0) {
    for (const char* key : {"bos_token", "eos_token"}) config[key] = get_token_string(vocabulary.eos_id);
  }
  write_file(directory / kTokenizerConfigFileName, serialize_json(config) + '\n');
}

}  // namespace kiln
