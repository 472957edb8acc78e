#include "base/json.hpp"
#include "model/config.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

ModelConfig parse_config_text(std::string_view text) { return parse_model_config(parse_json_object(text)); }

std::string get_config_parse_error(std::string_view text) {
  return expect_invalid_input([&] { parse_config_text(text); });
}

}  // namespace

TEST_CASE("missing config keys default to GPT-2 values with dropout disabled") {
  CHECK(parse_config_text("{}") == find_preset("gpt2-124m"));
  CHECK(parse_config_text(R"({"n_embd": 384, "n_inner": null})").intermediate_size == 1536);
  CHECK(parse_config_text(R"({"hidden_size": 24.0, "num_hidden_layers": 3})") ==
        parse_config_text(R"({"n_embd": 24, "n_layer": 3})"));
}

TEST_CASE("Hugging Face config keys that do not affect the computation are accepted") {
  CHECK(parse_config_text(
            R"({"model_type": "gpt2", "n_ctx": 1024, "summary_type": "cls_index", "_num_labels": 1, "pruned_heads": {},
                   "eos_token_id": [1, 2], "task_specific_params": {"a": {"b": 1}}})") == ModelConfig{});
}

TEST_CASE("a model config may contain a BOM and CRLF line endings and comments") {
  CHECK(parse_config_text("\xef\xbb\xbf{\r\n// small\r\n\"n_layer\": 2\r\n}\r\n") ==
        parse_config_text(R"({"n_layer": 2})"));
}

TEST_CASE("an invalid model config is rejected with the key and its value and the valid values") {
  CHECK_CONTAINS(get_config_parse_error(R"({"n_layers": 2})"), "\"n_layers\"; did you mean n_layer?");
  CHECK_CONTAINS(get_config_parse_error(R"({"n_layer": 0})"), "n_layer is 0; use an integer from 1 to 1024");
  CHECK_CONTAINS(get_config_parse_error(R"({"n_layer": 1.5})"), "n_layer is 1.5");
  CHECK_CONTAINS(get_config_parse_error(R"({"n_embd": 1e30})"), "n_embd is 1e+30");
  CHECK_CONTAINS(get_config_parse_error(R"({"n_head": 7})"), "n_head is 7, but must divide n_embd (768)");
  CHECK_CONTAINS(get_config_parse_error(R"({"n_embd": 24, "hidden_size": 48})"), "remove one of them");
  CHECK_CONTAINS(get_config_parse_error(R"({"n_embd": 24, "n_embd": 48})"), "duplicate key \"n_embd\"");
  CHECK_CONTAINS(get_config_parse_error(R"({"attn_pdrop": 1})"), "attn_pdrop is 1; use a number from 0 and below 1");
  CHECK_CONTAINS(get_config_parse_error(R"({"tie_word_embeddings": "no"})"), "use true or false");
  CHECK_CONTAINS(get_config_parse_error(R"({"activation_function": "gelu_now"})"), "did you mean gelu_new?");
  CHECK_CONTAINS(get_config_parse_error(R"({"add_cross_attention": true})"), "add_cross_attention is true");
  CHECK_CONTAINS(get_config_parse_error(R"({"model_type": "llama", "rope_theta": 1})"), "model_type is \"llama\"");
  CHECK_CONTAINS(get_config_parse_error("{\n\"n_layer\": 2,\n}"), "line 3");
  CHECK_CONTAINS(get_config_parse_error("[1]"), "expected a JSON object");
  CHECK_CONTAINS(get_config_parse_error(std::string(100000, '[')), "nested");
}

}  // namespace kiln::test
