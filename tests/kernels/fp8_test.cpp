#include "base/fp8.hpp"

#include <random>

#include "cuda/lowering/registry.hpp"
#include "support/model_utils.hpp"

namespace kiln::test {
namespace {

const Model kFp8TestModel{.config = {.vocab_size = 70,
                                     .max_seq_len = 48,
                                     .hidden_size = 64,
                                     .num_layers = 2,
                                     .num_heads = 1,
                                     .intermediate_size = 224}};

Device open_fp8_device(const char* device_name) {
  return open_device({.device = device_name, .precision = "fp8", .quiet = true});
}

/// Multiplies one GEMM's input by `factor` and divides its weights by `factor`. The model computes the same function,
/// but the FP8 scales must adapt.
void rescale_gemm_operands(const Trainer& trainer, float factor) {
  const std::map<std::string, float> factors{{"h.1.ln_2.weight", factor}, {"h.1.mlp.c_fc.weight", 1 / factor}};
  for (const Parameter& parameter : trainer.get_program().parameters.get_all()) {
    if (!factors.contains(parameter.name)) continue;
    std::vector<float> values = trainer.get_executable().download(parameter.master);
    for (float& value : values) value *= factors.at(parameter.name);
    trainer.get_executable().upload(parameter.master, std::span(values));
  }
  trainer.get_executable().run_graph(trainer.get_program().cast_weights);
}

/// Compares FP8 with fp32 gradients. The learning rate is 0, so both trainers keep identical weights.
void check_dynamic_scaling(const Device& device, const BatchShape& shape) {
  constexpr OptimizerSettings kZeroLearningRate{.learning_rate = 0, .min_learning_rate = 0};
  Trainer fp8_trainer(device, kFp8TestModel, shape, kZeroLearningRate, 1);
  Trainer fp32_trainer(get_cpu_device(), kFp8TestModel, shape, kZeroLearningRate, 1);
  const auto run_and_compare_step = [&](i64 step) {
    const Batch batch = make_random_batch(shape, kFp8TestModel.config.vocab_size, step);
    const StepResult result = run_step(fp8_trainer, step, batch);
    CHECK(result.loss == doctest::Approx(run_step(fp32_trainer, step, batch).loss).epsilon(0.01));
    const NamedTensors expected = read_parameters(fp32_trainer, &Parameter::gradient);
    for (const auto& entry : read_parameters(fp8_trainer, &Parameter::gradient)) {
      const std::string& name = entry.first;
      // Quantization adds about 5% error to each GEMM's gradient operand and 3% to the other, over several GEMMs.
      const double error = compute_relative_error(entry.second, expected.at(name));
      CHECK_MESSAGE(error < 0.2, name, " at step ", step);
      if (name == "h.0.mlp.c_fc.weight") CHECK(error > 0.02);
    }
    return result.fp8_retries.value();
  };
  CHECK(run_and_compare_step(1).retry_count > 0);
  CHECK(run_and_compare_step(2).retry_count == 0);

  for (const Trainer* trainer : {&fp8_trainer, &fp32_trainer}) rescale_gemm_operands(*trainer, 1000);
  const Fp8RetryStats spike = run_and_compare_step(3);
  CHECK(spike.retry_count > 0);
  CHECK(spike.saturated_count > 0);

  for (const Trainer* trainer : {&fp8_trainer, &fp32_trainer}) rescale_gemm_operands(*trainer, 1e-6F);
  CHECK(run_and_compare_step(4).retry_count > 0);
  CHECK(run_and_compare_step(5).retry_count == 0);
}

}  // namespace

TEST_CASE("FP8 encoding rounds to nearest even and saturates") {
  const Fp8Codec e4m3(DType::e4m3);
  const Fp8Codec e5m2(DType::e5m2);
  CHECK(e4m3.encode(1) == 0x38);
  CHECK(e4m3.encode(-1e9F) == 0xfe);
  CHECK(e4m3.decode(0x7e) == 448);
  CHECK(e4m3.decode(1) == 0x1p-9F);
  CHECK(e5m2.encode(1) == 0x3c);
  CHECK(e5m2.decode(e5m2.encode(INFINITY)) == 57344);
  CHECK(std::isnan(e5m2.decode(e5m2.encode(NAN))));
  for (const Fp8Codec& codec : {e4m3, e5m2}) {
    for (u8 byte = 0; byte < codec.encode(INFINITY); ++byte) {
      const float midpoint = (codec.decode(byte) + codec.decode(byte + 1)) / 2;
      REQUIRE(codec.encode(codec.decode(byte)) == byte);
      REQUIRE(codec.encode(std::nextafter(midpoint, 0.0F)) == byte);
      REQUIRE(codec.encode(midpoint) == byte + byte % 2);
      REQUIRE(codec.encode(-std::nextafter(midpoint, INFINITY)) == 0x80 + byte + 1);
    }
  }
}

TEST_CASE("an updated FP8 scale neither saturates nor underflows for the same amax") {
  std::mt19937 rng(1);
  for (const Fp8Format format : {Fp8Format::e4m3, Fp8Format::e5m2}) {
    Fp8Scale state{};
    update_fp8_scale(state, format);
    for (int step = 0; step < 2000; ++step) {
      const float amax = std::exp2(std::uniform_real_distribution<float>(-60, 60)(rng));
      state.amax = amax;
      update_fp8_scale(state, format);
      REQUIRE(amax * state.scale <= get_fp8_scaling_config(format).max_value);
      REQUIRE(state.scale * state.scale_inv == 1);
      state.amax = amax;
      const Fp8ScaleStatus status = update_fp8_scale(state, format);
      REQUIRE(status.saturated_count + status.underflow_count == 0);
    }
  }
}

TEST_CASE("emulated FP8 gradients match fp32 at step 1 and after abrupt magnitude changes" * use_all_cores()) {
  check_dynamic_scaling(open_fp8_device("cpu"), {5, 7, 3});
}

GPU_TEST_CASE("FP8 gradients match fp32 at step 1 and after abrupt magnitude changes") {
  const Device device = open_fp8_device("cuda");
  check_dynamic_scaling(device, {5, 7, 3});
  check_dynamic_scaling(device, {4, 48});
}

TEST_CASE("FP8 uses less memory than bf16 and rejects unsupported GPUs and hidden sizes") {
  Device h100{.compiler = cuda::Compiler{},
              .variant_registry = cuda::make_variant_registry({90, 132}),
              .precision = DType::bf16};
  const auto get_planned_bytes = [&](const ModelConfig& config) {
    return plan_training(config, {16, 1024}, h100, 1).plan.get_total_bytes();
  };
  const i64 bf16_bytes = get_planned_bytes({});
  h100.fp8 = true;
  CHECK(get_planned_bytes({}) < bf16_bytes);
  CHECK_CONTAINS(expect_invalid_input([&] { get_planned_bytes({.hidden_size = 80, .num_heads = 1}); }),
                 "multiples of 32");
  CHECK_CONTAINS(expect_invalid_input([] { open_device({.precision = "fp8", .architecture = "sm_80"}); }),
                 "sm_89 or later");
}

}  // namespace kiln::test
