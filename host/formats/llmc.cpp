#include "formats/llmc.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/error.hpp"
#include "base/text.hpp"
#include "formats/llmc_header.hpp"

namespace kiln {
namespace {

using Header = std::array<i32, kLlmcHeaderBytes / sizeof(i32)>;

constexpr i64 kVocabAlignment = 128;
constexpr const char* kTokenEmbeddingName = "wte.weight";

Header read_header(std::string_view file, LlmcKind kind) {
  const auto header = read_value<Header>(file, 0);
  if (!is_llmc_file(file))
    throw_invalid_input("not an llm.c {}: expected the magic number {}", get_name(kind), static_cast<i32>(kind));
  if (read_llmc_kind(file) != kind)
    throw_invalid_input("the file is an llm.c {}, not a {}", get_name(read_llmc_kind(file)), get_name(kind));
  if (file.size() < sizeof header) throw_invalid_input("the file is truncated within its header");
  return header;
}

/// Returns `header[index]` after a range check, which keeps all sizes computed from the header from overflowing.
i64 read_header_field(const Header& header, int index, const char* name, i64 min_value, i64 max_value) {
  if (header[index] < min_value || header[index] > max_value) {
    throw_invalid_input("the header field {} is {}; expected {} to {}", name, header[index], min_value, max_value);
  }
  return header[index];
}

i64 count_elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), i64{1}, std::multiplies());
}

using Layout = std::vector<std::pair<std::string, Shape>>;

/// Returns the tensor names and shapes in file order: by parameter type, then by layer.
Layout make_layout(const LlmcConfig& config, i64 padded_vocab_size) {
  const i64 hidden_size = config.hidden_size;
  const Layout layer_layout = {{"ln_1", {hidden_size}},
                               {"attn.c_attn", {3 * hidden_size, hidden_size}},
                               {"attn.c_proj", {hidden_size, hidden_size}},
                               {"ln_2", {hidden_size}},
                               {"mlp.c_fc", {4 * hidden_size, hidden_size}},
                               {"mlp.c_proj", {hidden_size, 4 * hidden_size}}};
  Layout layout = {{kTokenEmbeddingName, {padded_vocab_size, hidden_size}},
                   {"wpe.weight", {config.max_seq_len, hidden_size}}};
  for (const auto& [name, shape] : layer_layout) {
    for (i64 i = 0; i < config.num_layers; ++i) layout.emplace_back(fmt::format("h.{}.{}.weight", i, name), shape);
    for (i64 i = 0; i < config.num_layers; ++i)
      layout.emplace_back(fmt::format("h.{}.{}.bias", i, name), Shape{shape[0]});
  }
  layout.insert(layout.end(), {{"ln_f.weight", {hidden_size}}, {"ln_f.bias", {hidden_size}}});
  return layout;
}

/// Parses the tensors that occupy `file` from `offset` to its end.
StoredTensors parse_tensors(std::string_view file, i64 offset, const LlmcConfig& config, i64 padded_vocab_size,
                            DType dtype) {
  const Layout layout = make_layout(config, padded_vocab_size);
  i64 end_offset = offset;
  for (const auto& entry : layout) end_offset += count_elements(entry.second) * get_element_bytes(dtype);
  if (end_offset != std::ssize(file)) {
    throw_invalid_input("the file has {} bytes, but its dimensions require {}{}", format_count(std::ssize(file)),
                        format_count(end_offset), end_offset > std::ssize(file) ? "; it may be truncated" : "");
  }
  StoredTensors tensors;
  for (auto [name, shape] : layout) {
    const i64 padded_bytes = count_elements(shape) * get_element_bytes(dtype);
    if (name == kTokenEmbeddingName) shape[0] = config.vocab_size;
    tensors[name] = {dtype == DType::f32 ? "F32" : "BF16", shape,
                     file.substr(offset, count_elements(shape) * get_element_bytes(dtype))};
    offset += padded_bytes;
  }
  return tensors;
}

std::vector<i32> parse_tokens(std::string_view bytes, const char* role, i64 vocab_size) {
  std::vector<i32> tokens(bytes.size() / sizeof(i32));
  bytes.copy(reinterpret_cast<char*>(tokens.data()), bytes.size());
  const auto invalid_token =
      std::find_if(tokens.begin(), tokens.end(), [&](i32 id) { return id < 0 || id >= vocab_size; });
  if (invalid_token != tokens.end()) {
    throw_invalid_input("{} {} has the token id {}, but the model's vocab_size is {}", role,
                        invalid_token - tokens.begin(), *invalid_token, vocab_size);
  }
  return tokens;
}

}  // namespace

LlmcModel parse_llmc_model(std::string_view file) {
  const Header header = read_header(file, LlmcKind::model);
  const i32 version = header[1];
  if (version != 1 && version != 3 && version != 5) {
    throw_invalid_input(
        "unsupported llm.c model version {} (supported: 1, 3 and 5); export it again with train_gpt2.py", version);
  }
  const LlmcConfig config{.max_seq_len = read_header_field(header, 2, "max_seq_len", 1, 1 << 20),
                          .vocab_size = read_header_field(header, 3, "vocab_size", 1, 1 << 24),
                          .num_layers = read_header_field(header, 4, "num_layers", 1, 1 << 10),
                          .num_heads = read_header_field(header, 5, "num_heads", 1, 1 << 16),
                          .hidden_size = read_header_field(header, 6, "hidden_size", 1, 1 << 16)};
  const i64 padded_vocab_size =
      version == 1 ? config.vocab_size : read_header_field(header, 7, "padded_vocab_size", config.vocab_size, 1 << 24);
  return {config,
          parse_tensors(file, sizeof header, config, padded_vocab_size, version == 5 ? DType::bf16 : DType::f32)};
}

LlmcDebugState parse_llmc_debug_state(std::string_view file, const LlmcConfig& config) {
  const Header header = read_header(file, LlmcKind::debug_state);
  const i64 version = read_header_field(header, 1, "version", 1, 2);
  LlmcDebugState state{.batch_size = read_header_field(header, 2, "batch_size", 1, 1 << 16),
                       .seq_len = read_header_field(header, 3, "seq_len", 1, config.max_seq_len)};
  const i64 token_count = state.batch_size * state.seq_len;
  const i64 inputs_offset = sizeof header;
  const i64 targets_offset = inputs_offset + token_count * get_element_bytes(DType::i32);
  const i64 logits_offset = targets_offset + token_count * get_element_bytes(DType::i32);
  const i64 loss_offset = logits_offset + token_count * config.vocab_size * get_element_bytes(DType::f32);
  const i64 padded_vocab_size = version == 1 ? config.vocab_size : round_up(config.vocab_size, kVocabAlignment);
  state.gradients = with_error_context("as a debug state of this model", [&] {
    return parse_tensors(file, loss_offset + get_element_bytes(DType::f32), config, padded_vocab_size, DType::f32);
  });
  state.inputs = parse_tokens(file.substr(inputs_offset, targets_offset - inputs_offset), "input", config.vocab_size);
  state.targets =
      parse_tokens(file.substr(targets_offset, logits_offset - targets_offset), "target", config.vocab_size);
  state.logits = {"F32", {token_count, config.vocab_size}, file.substr(logits_offset, loss_offset - logits_offset)};
  state.loss = read_value<float>(file, loss_offset);
  return state;
}

void write_llmc_model(const fs::path& path, const LlmcConfig& config, DType dtype,
                      const std::vector<TensorToSave>& tensors) {
  const i64 padded_vocab_size = round_up(config.vocab_size, kVocabAlignment);
  const std::array<i64, 8> fields = {static_cast<i32>(LlmcKind::model),
                                     dtype == DType::f32 ? 3 : 5,
                                     config.max_seq_len,
                                     config.vocab_size,
                                     config.num_layers,
                                     config.num_heads,
                                     config.hidden_size,
                                     padded_vocab_size};
  Header header{};
  std::copy(fields.begin(), fields.end(), header.begin());
  TensorWriter writer(path, to_byte_view(std::span<i32>(header)), dtype);
  for (const auto& [name, shape] : make_layout(config, padded_vocab_size)) {
    const TensorToSave& tensor = *std::ranges::find(tensors, name, &TensorToSave::name);
    writer.append(tensor.get_data(), tensor.transposed);
    const std::vector<float> padding(count_elements(shape) - count_elements(tensor.shape));
    writer.append(make_float_tensor_view(padding, {std::ssize(padding)}));
  }
  writer.finish();
}

}  // namespace kiln
