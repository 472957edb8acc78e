#include "model/config.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/resources.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

constexpr i64 kMaxHeadDim = 1024;

struct SizeKey {
  const char* name;
  const char* alias;
  i64 ModelConfig::*field;
  i64 max_value;
};

constexpr SizeKey kSizeKeys[] = {
    {"vocab_size", nullptr, &ModelConfig::vocab_size, 1 << 24},
    {"n_positions", "max_position_embeddings", &ModelConfig::max_seq_len, 1 << 20},
    {"n_embd", "hidden_size", &ModelConfig::hidden_size, 1 << 16},
    {"n_layer", "num_hidden_layers", &ModelConfig::num_layers, 1 << 10},
    {"n_head", "num_attention_heads", &ModelConfig::num_heads, 1 << 16},
    {"n_inner", nullptr, &ModelConfig::intermediate_size, 1 << 18},
};

struct FractionKey {
  const char* name;
  float ModelConfig::*field;
  bool allow_zero;
};

constexpr FractionKey kFractionKeys[] = {
    {"layer_norm_epsilon", &ModelConfig::norm_epsilon, false}, {"initializer_range", &ModelConfig::init_stddev, true},
    {"embd_pdrop", &ModelConfig::embedding_dropout, true},     {"attn_pdrop", &ModelConfig::attention_dropout, true},
    {"resid_pdrop", &ModelConfig::residual_dropout, true},
};

constexpr std::pair<const char*, bool ModelConfig::*> kBooleanKeys[] = {
    {"scale_attn_weights", &ModelConfig::scale_by_head_dim},
    {"scale_attn_by_inverse_layer_idx", &ModelConfig::scale_by_layer},
    {"tie_word_embeddings", &ModelConfig::tie_word_embeddings},
    {"zero_init_projections", &ModelConfig::zero_init_projections},
};

template <class T>
struct OptionalKey {
  const char* name;
  std::optional<T> ModelConfig::*field;
  double min_value, max_value;
};

constexpr std::pair<const char*, bool ModelConfig::*> kArchitectureBooleanKeys[] = {
    {"rms_norm", &ModelConfig::rms_norm},   {"embedding_norm", &ModelConfig::embedding_norm},
    {"use_bias", &ModelConfig::use_bias},   {"qk_norm", &ModelConfig::qk_norm},
    {"gated_mlp", &ModelConfig::gated_mlp},
};

constexpr OptionalKey<float> kArchitectureFloatKeys[] = {
    {"rope_theta", &ModelConfig::rope_theta, 1, 1e12},
    {"attention_multiplier", &ModelConfig::attention_multiplier, 1e-6, 100},
    {"logit_softcap", &ModelConfig::logit_softcap, 1, 1000}};

constexpr OptionalKey<i64> kArchitectureIntegerKeys[] = {
    {"sliding_window", &ModelConfig::sliding_window, 1, 1 << 20},
    {"document_separator", &ModelConfig::document_separator, 0, 1 << 24}};

/// A model that is not GPT-2 is saved with this model_type, so that the Auto classes of `transformers` reject it, and
/// with this prefix on activation_function, so that the GPT-2 class rejects it too.
constexpr std::string_view kKilnModelType = "kiln";
constexpr std::string_view kKilnActivationPrefix = "kiln:";

/// Keys for features that kiln does not implement, each with the only supported value.
constexpr std::pair<const char*, const char*> kFixedKeys[] = {
    {"add_cross_attention", "false"},
    {"is_encoder_decoder", "false"},
    {"pruned_heads", "{}"},
    {"quantization_config", "null"},
    {"auto_map", "null"},
    {"is_causal", "true"},
    {"n_special", "0"},
};

/// Keys that Hugging Face writes and that do not affect the model: metadata, other task heads and generation settings.
constexpr std::string_view kIgnoredKeys =
    "architectures transformers_version torch_dtype dtype n_ctx use_cache reorder_and_upcast_attn "
    "gradient_checkpointing attn_implementation chunk_size_feed_forward return_dict output_attentions "
    "output_hidden_states output_past torchscript use_bfloat16 tf_legacy_loss tokenizer_class name_or_path "
    "bos_token_id eos_token_id eos_token_ids pad_token_id sep_token_id decoder_start_token_id is_decoder "
    "tie_encoder_decoder cross_attention_hidden_size predict_special_tokens finetuning_task problem_type "
    "task_specific_params id2label label2id num_labels summary_activation summary_first_dropout "
    "summary_proj_to_labels summary_type summary_use_proj prefix max_length min_length do_sample early_stopping "
    "num_beams num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty "
    "no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores "
    "return_dict_in_generate forced_bos_token_id forced_eos_token_id remove_invalid_values "
    "exponential_decay_length_penalty suppress_tokens begin_suppress_tokens";

/// Looks up config keys and tracks which were requested, so that unknown keys can be rejected.
class ConfigReader {
 public:
  explicit ConfigReader(const Json& json) : json_(json) {}

  /// Returns nullptr if `key` is missing or its value is JSON null.
  const Json* find_value(const char* key) {
    if (key == nullptr) return nullptr;
    known_keys_.emplace_back(key);
    const auto it = json_.find(key);
    return it == json_.end() || it->is_null() ? nullptr : &*it;
  }

  /// Call this after find_value has been called for every supported key.
  void check_unknown_keys(UnknownKeyPolicy unknown_key_policy) const {
    const std::vector<std::string> ignored_keys = split_string(kIgnoredKeys, ' ');
    for (const auto& item : json_.items()) {
      const auto is_listed_in = [&](const auto& keys) { return std::count(keys.begin(), keys.end(), item.key()) > 0; };
      if (item.key().starts_with('_') || is_listed_in(known_keys_) || is_listed_in(ignored_keys)) continue;
      // Ignoring a misspelled key would silently change the model, so even a distant resemblance is an error.
      if (const std::string* const similar_key =
              find_similar_word(item.key(), known_keys_, 1 + item.key().size() / 4)) {
        throw_invalid_input("unknown key {}; did you mean {}?", format_json_value(item.key()), *similar_key);
      }
      if (unknown_key_policy == UnknownKeyPolicy::reject) {
        throw_invalid_input("unknown key {}; {}", format_json_value(item.key()),
                            format_suggestion(item.key(), known_keys_));
      }
      log_info("config.json: ignoring the key {}, which GPT-2 does not define", format_json_value(item.key()));
    }
  }

 private:
  const Json& json_;
  std::vector<std::string> known_keys_;
};

void read_size(ConfigReader& reader, const SizeKey& key, ModelConfig& config) {
  const Json* primary_value = reader.find_value(key.name);
  const Json* alias_value = reader.find_value(key.alias);
  if (primary_value != nullptr && alias_value != nullptr && *primary_value != *alias_value) {
    throw_invalid_input("{} is {} but its alias {} is {}; remove one of them", key.name,
                        format_json_value(*primary_value), key.alias, format_json_value(*alias_value));
  }
  const Json* value = primary_value != nullptr ? primary_value : alias_value;
  if (value == nullptr) return;
  const double number = value->is_number() ? value->get<double>() : 0;
  if (number < 1 || number > static_cast<double>(key.max_value) || number != std::floor(number)) {
    throw_invalid_input("{} is {}; use an integer from 1 to {}", primary_value != nullptr ? key.name : key.alias,
                        format_json_value(*value), key.max_value);
  }
  config.*key.field = static_cast<i64>(number);
}

void read_fraction(ConfigReader& reader, const FractionKey& key, ModelConfig& config) {
  const Json* value = reader.find_value(key.name);
  if (value == nullptr) return;
  const float number = value->is_number() ? static_cast<float>(std::clamp(value->get<double>(), -1.0, 1.0)) : -1;
  if (number < 0 || number >= 1 || (number == 0 && !key.allow_zero)) {
    throw_invalid_input("{} is {}; use a number {} 0 and below 1", key.name, format_json_value(*value),
                        key.allow_zero ? "from" : "above");
  }
  config.*key.field = number;
}

void read_boolean(ConfigReader& reader, const char* key, bool& field) {
  const Json* value = reader.find_value(key);
  if (value == nullptr) return;
  if (!value->is_boolean()) throw_invalid_input("{} is {}; use true or false", key, format_json_value(*value));
  field = value->get<bool>();
}

template <class T>
void read_optional(ConfigReader& reader, const OptionalKey<T>& key, ModelConfig& config) {
  const Json* value = reader.find_value(key.name);
  if (value == nullptr) return;
  constexpr bool kIsInteger = std::is_integral_v<T>;
  const double number = value->is_number() ? value->get<double>() : -1;
  if (number < key.min_value || number > key.max_value || (kIsInteger && number != std::floor(number))) {
    throw_invalid_input("{} is {}; use {} from {} to {}, or omit the key", key.name, format_json_value(*value),
                        kIsInteger ? "an integer" : "a number", key.min_value, key.max_value);
  }
  config.*key.field = static_cast<T>(number);
}

void read_architecture_options(ConfigReader& reader, ModelConfig& config) {
  for (const auto& [key, field] : kArchitectureBooleanKeys) read_boolean(reader, key, config.*field);
  for (const auto& key : kArchitectureFloatKeys) read_optional(reader, key, config);
  for (const auto& key : kArchitectureIntegerKeys) read_optional(reader, key, config);
  if (config.document_separator >= config.vocab_size) {
    throw_invalid_input("document_separator is {}; use a token ID less than vocab_size ({})",
                        *config.document_separator, config.vocab_size);
  }
  if ((config.rope_theta || config.qk_norm) && config.hidden_size / config.num_heads % 2 != 0) {
    throw_invalid_input("{} requires an even head dimension, but n_embd / n_head is {}",
                        config.rope_theta ? "rope_theta" : "qk_norm", config.hidden_size / config.num_heads);
  }
}

/// Returns the architecture options whose values differ from GPT-2's.
Json serialize_architecture_options(const ModelConfig& config) {
  Json keys = Json::object();
  for (const auto& [key, field] : kArchitectureBooleanKeys) {
    if (config.*field != ModelConfig{}.*field) keys[key] = config.*field;
  }
  for (const auto& key : kArchitectureFloatKeys) {
    if (config.*key.field) keys[key.name] = to_shortest_double(*(config.*key.field));
  }
  for (const auto& key : kArchitectureIntegerKeys) {
    if (config.*key.field) keys[key.name] = *(config.*key.field);
  }
  return keys;
}

Activation parse_activation(const Json& value) {
  std::vector<std::string> known_names;
  for (const auto& [name, activation] : kActivationNames) {
    if (value == name || value == std::string(kKilnActivationPrefix) + name) return activation;
    known_names.emplace_back(name);
  }
  if (value.is_string() && value.get<std::string>().ends_with("glu")) {
    throw_invalid_input(R"(activation_function is {}; set "gated_mlp": true, with "silu" for SwiGLU)",
                        format_json_value(value));
  }
  throw_invalid_input("activation_function is {}; {}", format_json_value(value),
                      format_suggestion(value.is_string() ? value.get<std::string>() : "", known_names));
}

void validate_num_heads(const ModelConfig& config) {
  if (config.hidden_size % config.num_heads == 0 && config.hidden_size / config.num_heads <= kMaxHeadDim) return;
  i64 nearest = config.hidden_size;
  for (i64 num_heads = ceil_div(config.hidden_size, kMaxHeadDim); num_heads < config.hidden_size; ++num_heads) {
    if (config.hidden_size % num_heads == 0 &&
        std::abs(num_heads - config.num_heads) < std::abs(nearest - config.num_heads))
      nearest = num_heads;
  }
  throw_invalid_input(
      "n_head is {}, but must divide n_embd ({}) with a head dimension of at most {}; the nearest valid value is {}",
      config.num_heads, config.hidden_size, kMaxHeadDim, nearest);
}

}  // namespace

bool ModelConfig::is_gpt2() const { return serialize_architecture_options(*this).empty(); }

ModelConfig parse_model_config(const Json& json, UnknownKeyPolicy unknown_key_policy) {
  ConfigReader reader(json);
  ModelConfig config;
  const Json* type = reader.find_value("model_type");
  const bool is_kiln_model = type != nullptr && *type == kKilnModelType;
  if (type != nullptr && *type != "gpt2" && !is_kiln_model) {
    throw_invalid_input("model_type is {}, but kiln supports only GPT-2 models, with model_type \"gpt2\"",
                        format_json_value(*type));
  }
  for (const auto& [key, required_value] : kFixedKeys) {
    if (const auto value = json.find(key);
        value != json.end() && !value->is_null() && *value != Json::parse(required_value)) {
      throw_invalid_input("{} is {}, but kiln supports only the GPT-2 value, {}", key, format_json_value(*value),
                          required_value);
    }
  }
  config.intermediate_size = 0;
  for (const SizeKey& key : kSizeKeys) read_size(reader, key, config);
  if (config.intermediate_size == 0) config.intermediate_size = 4 * config.hidden_size;
  for (const FractionKey& key : kFractionKeys) read_fraction(reader, key, config);
  for (const auto& [key, field] : kBooleanKeys) read_boolean(reader, key, config.*field);
  if (const Json* value = reader.find_value("activation_function")) config.activation = parse_activation(*value);
  for (const auto& fixed_key : kFixedKeys) reader.find_value(fixed_key.first);
  validate_num_heads(config);
  // Like `transformers`, ignore the architecture options in a published GPT-2 model.
  if (is_kiln_model || unknown_key_policy == UnknownKeyPolicy::reject) read_architecture_options(reader, config);
  reader.check_unknown_keys(unknown_key_policy);
  return config;
}

Json to_config_json(const ModelConfig& config) {
  Json json = serialize_architecture_options(config);
  json["model_type"] = config.is_gpt2() ? "gpt2" : kKilnModelType;
  if (config.is_gpt2()) json["architectures"] = {"GPT2LMHeadModel"};
  for (const SizeKey& key : kSizeKeys) json[key.name] = config.*key.field;
  for (const FractionKey& key : kFractionKeys) json[key.name] = to_shortest_double(config.*key.field);
  for (const auto& [key, field] : kBooleanKeys) json[key] = config.*field;
  for (const auto& [name, activation] : kActivationNames) {
    if (activation == config.activation)
      json.emplace("activation_function", std::string(config.is_gpt2() ? "" : kKilnActivationPrefix) + name);
  }
  return json;
}

std::vector<std::string> get_preset_names() {
  std::vector<std::string> names;
  for (const Resource& preset : get_embedded_presets()) names.push_back(fs::path(preset.path).stem());
  return names;
}

std::optional<ModelConfig> find_preset(std::string_view name) {
  for (const Resource& preset : get_embedded_presets()) {
    if (fs::path(preset.path).stem() == name) return parse_model_config(parse_json_object(preset.text));
  }
  return std::nullopt;
}

}  // namespace kiln
