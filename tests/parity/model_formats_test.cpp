// Tests every supported weight format, `convert` and `verify`. tools/fixtures/make_format_fixtures.py saved one model
// in all of these formats.
#include "base/json.hpp"
#include "support/model_utils.hpp"

namespace kiln::test {
namespace {

fs::path get_format_fixture(const char* name) { return get_fixtures_directory() / "formats" / name; }

NamedTensors load_master_weights(const fs::path& model_path, const Device& device = get_cpu_device()) {
  return read_parameters(Trainer(device, open_model(model_path), {1, 1}, {}, 1), &Parameter::master);
}

/// Temporary directory with a copy of tests/fixtures/formats.
struct ModelFormatsFixture : TemporaryDirectory {
  ModelFormatsFixture() { fs::copy(get_format_fixture(""), get_path(), fs::copy_options::recursive); }

  [[nodiscard]] std::string get_open_error(const char* model) const {
    return expect_invalid_input([&] { open_model(get_path() / model); });
  }

  void set_config_value(const char* key, const Json& value) const {
    Json config = read_json_object(get_format_fixture("fp32/config.json"));
    config[key] = value;
    write_contents("fp32/config.json", config.dump());
  }

  /// Rewrites fp32/model.safetensors, saving each original tensor under every name that `get_new_names` returns for it.
  void rename_tensors(const std::function<std::vector<std::string>(const std::string&)>& get_new_names) const {
    const Weights weights(get_format_fixture("fp32"));
    std::vector<TensorToSave> tensors;
    for (const auto& entry : weights.get_tensors()) {
      for (const std::string& name : get_new_names(entry.first)) {
        tensors.push_back({name, entry.second.shape, [&] { return entry.second; }});
      }
    }
    write_safetensors(get_path() / "fp32/model.safetensors", tensors);
  }

  void copy_tensor(const char* source_name, const char* destination_name) const {
    rename_tensors([&](const std::string& name) {
      return name == source_name ? Names{name, destination_name} : Names{name};
    });
  }

  using Names = std::vector<std::string>;
};

/// Returns `file` with its 32-bit word at `index` set to `value`.
std::string replace_header_field(std::string file, size_t index, i32 value) {
  return file.replace(index * sizeof value, sizeof value, to_byte_view(std::span(&value, 1)));
}

void check_all_formats_load(const Device& device) {
  NamedTensors expected;
  const Weights weights(get_format_fixture("fp32"));
  for (const auto& entry : weights.get_tensors()) expected[entry.first] = entry.second.to_floats();
  for (const char* format_path :
       {"fp32", "sharded_fp16", "bare_bf16", "llmc/model_v1.bin", "llmc/model_v3.bin", "llmc/model_v5.bin"}) {
    CHECK_MESSAGE((load_master_weights(get_format_fixture(format_path), device) == expected), std::string(format_path));
  }
}

void check_verify_passes(const std::string& options, double tolerance) {
  const ModelFormatsFixture fixture;
  for (const char* files : {"llmc/state_v1.bin --model llmc/model_v1.bin", "llmc/state_v2.bin --model sharded_fp16"}) {
    const auto result = fixture.run_shell(fmt::format("kiln verify {} --json {}", files, options));
    REQUIRE_MESSAGE(result.exit_code == 0, result.out, result.err);
    const Json checks = Json::parse(result.out)["checks"];
    CHECK(checks.size() == 2 + 28);
    for (const Json& check : checks) CHECK(check["error"] < tolerance);
  }
}

}  // namespace

TEST_CASE("every model format loads bitwise identical weights") { check_all_formats_load(get_cpu_device()); }
GPU_TEST_CASE("every model format loads bitwise identical weights") {
  check_all_formats_load(get_gpu_device(DType::bf16));
}

TEST_CASE("matrices larger than the staging buffer load correctly in both dtypes and layouts" * use_all_cores()) {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("wide.json",
                          R"({"vocab_size": 2001, "n_positions": 3, "n_embd": 610, "n_layer": 1, "n_head": 2})");
  const Model model = open_model(temp_dir.get_path() / "wide.json");
  const Trainer trainer(get_cpu_device(), model, {1, 1}, {}, 1);
  save_model(temp_dir.get_path(), model.config, trainer.get_program().parameters, trainer.get_executable(), nullptr);
  REQUIRE(temp_dir.run_shell("kiln convert . a.bin && kiln convert . b.bin --precision bf16").exit_code == 0);
  REQUIRE(temp_dir.run_shell("kiln convert a.bin b --precision bf16").exit_code == 0);
  NamedTensors expected = read_parameters(trainer, &Parameter::master);
  for (const char* format_path : {".", "a.bin"})
    CHECK((load_master_weights(temp_dir.get_path() / format_path) == expected));
  for (auto& entry : expected) {
    for (float& value : entry.second) value = to_float(to_bf16(value));
  }
  for (const char* format_path : {"b", "b.bin"})
    CHECK((load_master_weights(temp_dir.get_path() / format_path) == expected));
}

TEST_CASE("every fp16 value converts to fp32 exactly") {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const auto half = static_cast<u16>(bits);
    const float value = StoredTensor{"F16", {1}, to_byte_view(std::span(&half, 1))}.to_floats()[0];
    const int exponent = (bits >> 10) & 31;
    const int fraction = bits & 1023;
    const double magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    REQUIRE(std::signbit(value) == (bits >= 1 << 15));
    REQUIRE((exponent < 31 ? std::abs(value) == magnitude : fraction == 0 ? std::isinf(value) : std::isnan(value)));
  }
}

TEST_CASE("loading accepts name prefixes and tied-weight aliases and ignores task heads and extra config keys") {
  using Names = ModelFormatsFixture::Names;
  const ModelFormatsFixture fixture;
  const auto has_original_weights = [&] {
    return load_master_weights(fixture.get_path() / "fp32") == load_master_weights(get_format_fixture("fp32"));
  };
  fixture.rename_tensors([](const std::string& name) { return Names{"module._orig_mod.transformer." + name}; });
  CHECK(has_original_weights());
  fixture.rename_tensors([](const std::string& name) { return Names{name == "wte.weight" ? "lm_head.weight" : name}; });
  CHECK(has_original_weights());
  fixture.copy_tensor("wte.weight", "lm_head.weight");
  CHECK(has_original_weights());
  fixture.copy_tensor("wpe.weight", "score.weight");
  fixture.set_config_value("trained_by", "someone");
  CHECK(has_original_weights());
}

TEST_CASE("weights that do not match the model config are rejected with the tensor name") {
  const ModelFormatsFixture fixture;
  const std::vector<std::tuple<const char*, Json, const char*>> edits = {
      {"n_layer", 3, "lack the tensor h.2.ln_1.weight"},
      {"n_layer", 1, "does not belong to the 1 GPT-2 layers"},
      {"vocab_size", 1 << 24, "wte.weight has shape [37, 8]"},
      {"tie_word_embeddings", false, "lack the tensor lm_head.weight"},
      {"model_type", "llama", "model_type is \"llama\", but kiln supports only GPT-2"},
      {"n_layers", 2, "did you mean n_layer?"}};
  for (const auto& [key, value, message] : edits) {
    fixture.set_config_value(key, value);
    CHECK_CONTAINS(fixture.get_open_error("fp32"), message);
  }
  fixture.set_config_value("n_layer", 2);
  fixture.copy_tensor("wpe.weight", "lm_head.weight");
  CHECK_CONTAINS(fixture.get_open_error("fp32"), "set tie_word_embeddings to false");
  fixture.copy_tensor("wpe.weight", "h.0.attn.c_attn.lora_A.weight");
  CHECK_CONTAINS(fixture.get_open_error("fp32"), "lora_A");
  fixture.copy_tensor("wpe.weight", "transformer.wpe.weight");
  CHECK_CONTAINS(fixture.get_open_error("fp32"), "duplicate tensor");
}

TEST_CASE("a model directory without usable weights is rejected with the cause") {
  const ModelFormatsFixture fixture;
  CHECK_CONTAINS(fixture.get_open_error("fp32/model.safetensors"), "specify its directory");
  fixture.write_contents("fp32/model.safetensors",
                         "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
  CHECK_CONTAINS(fixture.get_open_error("fp32"), "git lfs pull");
  fs::remove(fixture.get_path() / "fp32/model.safetensors");
  CHECK_CONTAINS(fixture.get_open_error("fp32"), "found neither model.safetensors nor");
  fixture.write_contents("fp32/pytorch_model.bin", "PK\3\4");
  CHECK_CONTAINS(fixture.get_open_error("fp32"), "only pickled weights");
  CHECK_CONTAINS(fixture.get_open_error("fp32/pytorch_model.bin"), "PyTorch pickle");

  fs::remove(fixture.get_path() / "sharded_fp16/model-00002-of-00002.safetensors");
  CHECK_CONTAINS(fixture.get_open_error("sharded_fp16"), "model-00002-of-00002.safetensors: No such file");
  for (const auto& [file, message] :
       {std::pair{"../bare_bf16/model.safetensors", "not a file name in the same directory"},
        {"model-00001-of-00002.safetensors", "does not contain the tensor \"x\""}}) {
    fixture.write_contents("sharded_fp16/model.safetensors.index.json", Json{{"weight_map", {{"x", file}}}}.dump());
    CHECK_CONTAINS(fixture.get_open_error("sharded_fp16"), message);
  }
}

TEST_CASE("an llm.c file that is inconsistent with its header is rejected") {
  const std::string model = read_file(get_format_fixture("llmc/model_v3.bin"));
  const std::string state = read_file(get_format_fixture("llmc/state_v2.bin"));
  const LlmcConfig sizes = parse_llmc_model(model).config;
  const auto get_model_error = [](const std::string& file) {
    return expect_invalid_input([&] { parse_llmc_model(file); });
  };
  const auto get_state_error = [&](const std::string& file) {
    return expect_invalid_input([&] { parse_llmc_debug_state(file, sizes); });
  };
  CHECK_CONTAINS(get_model_error(state), "is an llm.c debug state, not a GPT-2 model");
  CHECK_CONTAINS(get_model_error(replace_header_field(model, 1, 4)), "version 4");
  CHECK_CONTAINS(get_model_error(replace_header_field(model, 6, 1 << 16)), "may be truncated");
  CHECK_CONTAINS(get_model_error(replace_header_field(model, 7, 36)), "padded_vocab_size is 36");
  CHECK_CONTAINS(get_model_error(model + "x"), "its dimensions require 12,416");
  CHECK_CONTAINS(get_state_error(replace_header_field(state, 256 + 15 + 2, 37)), "target 2 has the token id 37");
  for (const i32 value : {-1, 0, INT32_MAX}) {
    for (size_t field = 0; field < 8; ++field) get_model_error(replace_header_field(model, field, value));
    for (size_t field = 0; field < 4; ++field) get_state_error(replace_header_field(state, field, value));
  }
  for (size_t size = 0; size < model.size(); size += 127) {
    get_model_error(model.substr(0, size));
    get_state_error(state.substr(0, size));
  }
}

TEST_CASE("convert produces byte-exact llm.c and safetensors data") {
  const ModelFormatsFixture fixture;
  const auto result = fixture.run_shell(
      "kiln convert sharded_fp16 'new é/3.bin' && cmp 'new é/3.bin' llmc/model_v3.bin && "
      "kiln convert llmc/model_v1.bin 5.bin --precision bf16 && cmp 5.bin llmc/model_v5.bin && "
      "mkdir back && kiln convert llmc/model_v5.bin back/ && kiln convert back new/ && diff -r back new");
  REQUIRE_MESSAGE(result.exit_code == 0, result.out, result.err);
  const SafetensorsFile written(fixture.get_path() / "back/model.safetensors");
  const SafetensorsFile original(get_format_fixture("fp32/model.safetensors"));
  CHECK(written.get_tensors().size() == original.get_tensors().size());
  for (const auto& entry : original.get_tensors())
    CHECK((written.get_tensors().at(entry.first).bytes == entry.second.bytes));
  CHECK(Json::parse(fixture.run_shell("kiln convert back again.bin --json").out)["out"] == "again.bin");
  CHECK(open_model(fixture.get_path() / "back").config == open_model(get_format_fixture("fp32")).config);
}

TEST_CASE("convert never overwrites files and leaves no partial output on error") {
  const ModelFormatsFixture fixture;
  fixture.set_config_value("activation_function", "gelu");
  const std::vector<fs::path> initial_files = expand_glob(fixture.get_path() / "*");
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"bare_bf16 llmc/model_v1.bin", "already exists"}, {"bare_bf16 fp32", "already exists"},
      {"fp32 a.bin", "activation_function is \"gelu\""}, {"tiny a.bin", "has no weights"},
      {"fp32 a --precision fp8", "use fp32 or bf16"},    {"fp32", "requires an input model and an output path"}};
  for (const auto& [arguments, message] : cases) {
    const auto result = fixture.run_shell(fmt::format("kiln convert {}", arguments));
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, message);
  }
  CHECK(expand_glob(fixture.get_path() / "*") == initial_files);
  CHECK(expand_glob(fixture.get_path() / ".*.partial").empty());
}

TEST_CASE("verify passes on debug states generated by PyTorch") { check_verify_passes("--device cpu", 1e-3); }
GPU_TEST_CASE("verify passes on debug states generated by PyTorch") {
  check_verify_passes("--device cuda --precision fp32", 1e-3);
  check_verify_passes("--device cuda --precision bf16", 0.2);
}

TEST_CASE("verify fails only the check whose tensor is incorrect or NaN") {
  const ModelFormatsFixture fixture;
  const std::string state = fixture.read_contents("llmc/state_v2.bin");
  constexpr size_t kLogitsOffset = 256 + 2 * 15;
  const std::vector<std::tuple<size_t, float, const char*>> corruptions = {{kLogitsOffset + 400, 9, "logits"},
                                                                           {kLogitsOffset + 15 * 37, 3, "loss"},
                                                                           {state.size() / 4 - 1, NAN, "ln_f.bias"}};
  for (const auto& [index, value, name] : corruptions) {
    fixture.write_contents("wrong.bin", replace_header_field(state, index, std::bit_cast<i32>(value)));
    const auto result = fixture.run_shell("kiln verify wrong.bin --model fp32 --device cpu --json");
    CHECK(result.exit_code == 1);
    CHECK_CONTAINS(result.err, "1 of 30 checks failed");
    const Json report = Json::parse(result.out);
    for (const Json& check : report["checks"]) {
      const bool is_expected_result = check["passed"] == (check["name"] != name);
      CHECK(is_expected_result);
    }
  }
}

}  // namespace kiln::test
