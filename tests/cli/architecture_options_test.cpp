// End-to-end tests of the architecture options (RMSNorm, RoPE, ...). transformers_test.cpp compares them with PyTorch.
#include "model/config.hpp"
#include "support/cli_fixture.hpp"

namespace kiln::test {
namespace {

constexpr const char* kAllOptionsConfig =
    R"({"vocab_size": 256, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2,
  "rms_norm": true, "use_bias": false, "rope_theta": 100, "qk_norm": true, "gated_mlp": true, "logit_softcap": 15,
  "activation_function": "silu", "zero_init_projections": true, "tie_word_embeddings": false, "sliding_window": 12,
  "embedding_norm": true, "document_separator": 0})";

void check_train_resume_generate(const std::string& device) {
  const CliFixture fixture;
  fixture.write_contents("modern.json", kAllOptionsConfig);
  const std::string train =
      "kiln train --model modern.json --data text.txt --batch 8 --lr 0.02 --optimizer muon "
      "--schedule constant --warmup 5 --device " +
      device;
  CHECK(fixture.run_json(train + " --steps 60 --out baseline")["loss"] < 0.3);

  CHECK(fixture.read_metrics_lines("baseline").front()["loss"] == doctest::Approx(std::log(256)).epsilon(1e-3));

  fixture.run_json(train + " --steps 25 --out resumed");
  CHECK_CONTAINS(fixture.run_shell("kiln train --resume --out resumed --steps 60 --optimizer adamw").err,
                 "--optimizer is adamw");
  fixture.run_json("kiln train --resume --out resumed --steps 60");
  CHECK((fixture.read_contents("resumed/model/model.safetensors") ==
         fixture.read_contents("baseline/model/model.safetensors")));

  const Json sample =
      fixture.run_json("kiln generate --model baseline --prompt 'the kiln' --tokens 40 --temperature 0");
  CHECK_CONTAINS(fixture.read_contents("text.txt"), "the kiln" + sample["text"].get<std::string>());
  CHECK_CONTAINS(fixture.run_shell("kiln convert baseline baseline.bin").err, "options that GPT-2 lacks");
}

}  // namespace

TEST_CASE("a model with all architecture options trains with Muon and resumes exactly and generates") {
  check_train_resume_generate("cpu");
}
TEST_CASE("a model with all architecture options trains and resumes and generates in emulated FP8") {
  check_train_resume_generate("cpu --precision fp8");
}
GPU_TEST_CASE("a model with all architecture options trains with Muon and resumes exactly and generates") {
  check_train_resume_generate("cuda");
  check_train_resume_generate("cuda --precision fp8");
}

TEST_CASE("the Muon loss on two ranks matches a single rank") {
  const CliFixture fixture;
  fixture.write_contents("modern.json", kAllOptionsConfig);
  const std::string train =
      "kiln train --model modern.json --data text.txt --batch 8 --optimizer muon --steps 10 --device cpu ";
  CHECK(fixture.run_json(train + "--out two --gpus 2 --exchange fp32")["loss"] ==
        doctest::Approx(fixture.run_json(train + "--out one")["loss"].get<double>()).epsilon(1e-4));
}

TEST_CASE("each architecture option sets model_type to kiln and round-trips through the config") {
  const Json all_options = parse_json_object(kAllOptionsConfig);
  for (const char* key : {"rms_norm", "use_bias", "rope_theta", "qk_norm", "gated_mlp", "logit_softcap",
                          "sliding_window", "embedding_norm", "document_separator"}) {
    const ModelConfig model_config = parse_model_config({{key, all_options[key]}});
    const Json config_json = to_config_json(model_config);
    CHECK_MESSAGE(config_json["model_type"] == "kiln", key);
    CHECK(config_json["activation_function"] == "kiln:gelu_new");
    CHECK(parse_model_config(config_json, UnknownKeyPolicy::ignore) == model_config);
  }
  CHECK(to_config_json(parse_model_config({{"zero_init_projections", true}}))["model_type"] == "gpt2");
  CHECK(parse_model_config({{"model_type", "gpt2"}, {"rope_theta", 100}}, UnknownKeyPolicy::ignore) == ModelConfig{});
}

TEST_CASE("an invalid architecture option is rejected with the valid values") {
  const auto get_config_error = [](const char* text) {
    return expect_invalid_input([&] { parse_model_config(parse_json_object(text)); });
  };
  CHECK_CONTAINS(get_config_error(R"({"sliding_window": 0})"), "use an integer from 1");
  CHECK_CONTAINS(get_config_error(R"({"rope_theta": true})"), "rope_theta is true; use a number from 1");
  CHECK_CONTAINS(get_config_error(R"({"document_separator": 50257})"), "less than vocab_size (50257)");
  CHECK_CONTAINS(get_config_error(R"({"n_embd": 30, "n_head": 2, "qk_norm": true})"), "even head dimension");
  CHECK_CONTAINS(get_config_error(R"({"activation_function": "swiglu"})"), "gated_mlp");
  CHECK_CONTAINS(get_config_error(R"({"rmsnorm": true})"), "did you mean rms_norm?");
}

TEST_CASE("the example training config runs with its model and step count overridden") {
  const CliFixture fixture;
  const std::string config_option = fmt::format("--config '{}' ", fs::absolute("examples/fast-124m.json").string());
  CHECK(fixture.run_json(kTrainCommand + config_option + "--seq 16 --steps 3 --out run")["steps"] == 3);
  CHECK_CONTAINS(fixture.run_shell("kiln eval --model run --data text.txt --precision fp8").err, "only for training");
}

TEST_CASE("kernel tools include Muon ops only with --optimizer muon and reject an unknown op name") {
  const CliFixture fixture;
  const std::string check_command = "kiln kernels check norm/ muon_step --device cpu --model small.json";
  CHECK_CONTAINS(fixture.run_shell(check_command).err, "no op, variant or kernel matches muon_step");
  CHECK_CONTAINS(
      fixture.run_shell("kiln kernels compile muon_step --arch sm_80 --model small.json --optimizer muon").out,
      "muon_step");
  CHECK_CONTAINS(fixture.run_shell("kiln profile --device cpu --model small.json --optimizer muon").out,
                 "muon_direction");
}

}  // namespace kiln::test
