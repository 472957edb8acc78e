#include "data/multiple_choice.hpp"

#include <charconv>
#include <utility>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "data/data_files.hpp"
#include "data/text/decompressing_reader.hpp"
#include "formats/llmc_header.hpp"

namespace kiln {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 30;
constexpr size_t kMaxLineBytes = size_t{1} << 20;

constexpr u16 kLlmcExampleDelimiter = 65535;

void validate_example(const MultipleChoiceExample& example) {
  const i64 ending_count = std::ssize(example.endings);
  if (ending_count < 2)
    throw_invalid_input("the example has {}; expected at least 2", pluralize(ending_count, "ending"));
  if (example.label < 0 || example.label >= ending_count) {
    throw_invalid_input("the label is {}; expected an ending index from 0 to {}", example.label, ending_count - 1);
  }
}

const Json& get_required_field(const Json& line, const char* key) {
  if (!line.contains(key))
    throw_invalid_input(R"(missing key "{}"; each line requires "ctx", "endings" and "label")", key);
  return line[key];
}

/// The Hub's copy of HellaSwag stores labels as strings, which are empty where the answers are withheld.
i64 parse_label(const Json& label) {
  const std::string text = label.is_string() ? label.get<std::string>() : label.dump();
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || std::abs(number) > 1e9 ||
      number != std::floor(number)) {
    throw_invalid_input("the label is {}; expected the zero-based index of the correct ending",
                        format_json_value(label));
  }
  return static_cast<i64>(number);
}

MultipleChoiceExample parse_jsonl_example(std::string_view text, const Tokenizer& tokenizer) {
  if (text.size() > kMaxLineBytes)
    throw_invalid_input("the line exceeds the limit of {} per example", format_bytes(kMaxLineBytes));
  // The JSON parser treats a NUL byte as the end of input and would silently ignore the rest.
  if (text.find('\0') != std::string_view::npos) throw_invalid_input("the line contains a NUL byte");
  const Json line = parse_json_object(text);
  const Json& context = get_required_field(line, "ctx");
  const Json& endings = get_required_field(line, "endings");
  if (!context.is_string()) throw_invalid_input("\"ctx\" is {}; expected a string", format_json_value(context));
  if (!endings.is_array() || !std::all_of(endings.begin(), endings.end(), std::mem_fn(&Json::is_string))) {
    throw_invalid_input("\"endings\" is {}; expected a list of strings", format_json_value(endings));
  }
  MultipleChoiceExample example{.context = tokenizer.encode(context.get<std::string>()),
                                .label = parse_label(get_required_field(line, "label"))};
  if (example.context.empty()) example.context.push_back(tokenizer.get_bos_id());
  for (const Json& ending : endings) example.endings.push_back(tokenizer.encode(" " + ending.get<std::string>()));
  validate_example(example);
  return example;
}

/// Reads uint16 values sequentially from a byte range.
struct Uint16Reader {
  std::string_view remaining;

  u16 read_uint16() {
    if (remaining.size() < sizeof(u16)) throw_invalid_input("unexpected end of file");
    return read_value<u16>(std::exchange(remaining, remaining.substr(sizeof(u16))), 0);
  }

  std::vector<i32> read_tokens() {
    std::vector<i32> tokens;
    for (u16 remaining_count = read_uint16(); remaining_count > 0; --remaining_count) tokens.push_back(read_uint16());
    if (tokens.empty()) throw_invalid_input("the context or an ending is empty");
    return tokens;
  }
};

MultipleChoiceExample parse_llmc_example(Uint16Reader& reader) {
  const size_t initial_bytes = reader.remaining.size();
  if (reader.read_uint16() != kLlmcExampleDelimiter)
    throw_invalid_input("missing the start delimiter {}", kLlmcExampleDelimiter);
  const u16 example_bytes = reader.read_uint16();
  reader.read_uint16();  // skip the example index
  MultipleChoiceExample example{.label = reader.read_uint16()};
  const u16 ending_count = reader.read_uint16();
  example.context = reader.read_tokens();
  while (example.endings.size() < ending_count) example.endings.push_back(reader.read_tokens());
  if (initial_bytes - reader.remaining.size() != example_bytes)
    throw_invalid_input("the declared size is {} bytes, but the actual size is {}", example_bytes,
                        initial_bytes - reader.remaining.size());
  validate_example(example);
  return example;
}

bool has_llmc_magic(std::string_view file) { return read_llmc_kind(file) == LlmcKind::multiple_choice; }

}  // namespace

std::vector<MultipleChoiceExample> parse_multiple_choice_jsonl(std::string_view file, const Tokenizer& tokenizer) {
  std::vector<MultipleChoiceExample> examples;
  file = remove_byte_order_mark(file);
  for (i64 line_number = 1; !file.empty(); ++line_number) {
    const std::string_view line = consume_line(file);
    if (is_blank(line)) continue;
    examples.push_back(
        with_error_context(fmt::format("line {}", line_number), [&] { return parse_jsonl_example(line, tokenizer); }));
  }
  return examples;
}

std::vector<MultipleChoiceExample> parse_llmc_multiple_choice(std::string_view file) {
  if (file.size() < kLlmcHeaderBytes || !has_llmc_magic(file)) {
    throw_invalid_input("missing the llm.c multiple-choice file header");
  }
  if (const auto version = read_value<i32>(file, 4); version != 1)
    throw_invalid_input("unsupported file version {}; expected 1", version);
  const auto example_count = read_value<i32>(file, 8);
  Uint16Reader reader{file.substr(kLlmcHeaderBytes)};
  constexpr i64 kMinExampleBytes = 11 * sizeof(u16);
  if (example_count < 1 || example_count > std::ssize(reader.remaining) / kMinExampleBytes) {
    throw_invalid_input("the header declares an invalid count of {} examples for {} bytes of data", example_count,
                        reader.remaining.size());
  }
  std::vector<MultipleChoiceExample> examples;
  for (i32 example_number = 1; example_number <= example_count; ++example_number) {
    examples.push_back(
        with_error_context(fmt::format("example {}", example_number), [&] { return parse_llmc_example(reader); }));
  }
  if (!reader.remaining.empty())
    throw_invalid_input("{} trailing bytes after the {} examples", reader.remaining.size(), example_count);
  return examples;
}

bool is_multiple_choice_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) return false;  // reading a pipe would consume its data
  std::string prefix;
  with_error_context(path.string(), [&] { DecompressingReader(path).read_at_least(prefix, kDetectionPrefixBytes); });
  if (has_llmc_magic(prefix)) return true;
  const std::string_view text = trim_whitespace(remove_byte_order_mark(prefix));
  // Search for the key without parsing, so that a syntax error in line 1 is reported as an invalid example.
  const std::string_view line = text.substr(0, text.find('\n'));
  constexpr std::string_view kKey = R"("endings")";
  for (size_t offset = line.find(kKey); offset != std::string_view::npos; offset = line.find(kKey, offset + 1)) {
    if (trim_whitespace(line.substr(offset + kKey.size())).starts_with(':')) return line.starts_with('{');
  }
  return false;
}

std::vector<MultipleChoiceExample> read_multiple_choice_examples(const fs::path& path, const Tokenizer* tokenizer) {
  return with_error_context(path.string(), [&] {
    std::string contents;
    if (DecompressingReader(path).read_at_least(contents, kMaxFileBytes + 1))
      throw_invalid_input("the file exceeds the size limit of {}", format_bytes(kMaxFileBytes));
    if (has_llmc_magic(contents)) return parse_llmc_multiple_choice(contents);
    if (tokenizer == nullptr)
      throw_invalid_input("text data requires a tokenizer, but the model has none; specify --tokenizer");
    return parse_multiple_choice_jsonl(contents, *tokenizer);
  });
}

}  // namespace kiln
