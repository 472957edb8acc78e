#include <numeric>

#include "cpu/backend.hpp"
#include "support/model_utils.hpp"

namespace kiln::test {
namespace {

Model make_small_model(float dropout_p, i64 hidden_size = 32, i64 vocab_size = 65) {
  return {.config = {.vocab_size = vocab_size,
                     .max_seq_len = 129,
                     .hidden_size = hidden_size,
                     .num_layers = 2,
                     .num_heads = 2,
                     .init_stddev = 0.1F,
                     .embedding_dropout = dropout_p,
                     .attention_dropout = dropout_p,
                     .residual_dropout = dropout_p}};
}

constexpr OptimizerSettings kFrozenOptimizer{.lr_schedule = LrSchedule::constant};
constexpr OptimizerSettings kConstantLrOptimizer{.learning_rate = 1e-3, .lr_schedule = LrSchedule::constant};

struct LossAndGradients {
  double loss;
  NamedTensors gradients;
};

LossAndGradients compute_loss_and_gradients(const Device& device, const Model& model, const Batch& batch,
                                            i64 micro_batch_size = 0) {
  Trainer trainer(device, model, {batch.get_batch_size(), batch.seq_len, micro_batch_size}, kFrozenOptimizer, 1);
  const double loss = run_step(trainer, 1, batch).loss;
  return {loss, read_parameters(trainer, &Parameter::gradient)};
}

void check_results_close(const LossAndGradients& actual, const LossAndGradients& expected, double tolerance) {
  CHECK(actual.loss == doctest::Approx(expected.loss).epsilon(tolerance / 10));
  for (const auto& entry : expected.gradients) {
    CHECK_MESSAGE(compute_relative_error(actual.gradients.at(entry.first), entry.second) <= tolerance, entry.first);
  }
}

double get_tolerance(const Device& device) { return device.precision == DType::bf16 ? 4e-2 : 2e-5; }

Device open_reference_device() {
  return open_device(
      {.device = "cpu", .kernels = {.preferred_variants = {std::string(cpu::kReferenceVariant)}}, .quiet = true});
}

void check_matches_reference_ops(const Device& device) {
  for (const i64 seq_len : {1, 3, 63, 65, 129}) {
    INFO("seq_len ", seq_len);
    const Model model = make_small_model(seq_len == 63 ? 0 : 0.2F, seq_len == 3 ? 30 : 32);
    const Batch batch = make_random_batch({3, seq_len}, model.config.vocab_size, seq_len);
    check_results_close(compute_loss_and_gradients(device, model, batch),
                        compute_loss_and_gradients(open_reference_device(), model, batch), get_tolerance(device));
  }
}

void check_initial_loss(const Device& device) {
  Model model = make_small_model(0, 30);
  model.config.init_stddev = ModelConfig{}.init_stddev;
  const Batch batch = make_random_batch({3, 7}, 65, 1);
  const LossAndGradients result = compute_loss_and_gradients(device, model, batch);
  CHECK(std::abs(result.loss - std::log(65)) < 0.1);
  check_results_close(result, compute_loss_and_gradients(open_reference_device(), model, batch), get_tolerance(device));
}

void check_causality(const Device& device) {
  const Model model = make_small_model(0);
  Batch batch = make_random_batch({1, 129}, model.config.vocab_size, 1);
  const std::vector<float> before = compute_logits(device, model, batch);
  for (const i64 changed_index : {128, 64, 33, 1}) {
    batch.inputs[changed_index] = (batch.inputs[changed_index] + 1) % 65;
    const std::vector<float> after = compute_logits(device, model, batch);
    CHECK((std::mismatch(before.begin(), before.end(), after.begin()).first - before.begin()) / 65 == changed_index);
  }
}

void check_gradient_accumulation(const Device& device) {
  const Model model = make_small_model(0.2F);
  Batch batch = make_random_batch({3, 15}, model.config.vocab_size, 2);
  std::fill_n(batch.targets.begin(), 15 + 14, kIgnoreIndex);  // sequences with 0, 1 and 15 unmasked targets
  const LossAndGradients expected = compute_loss_and_gradients(device, model, batch);
  check_results_close(compute_loss_and_gradients(device, model, batch, 1), expected, get_tolerance(device));
  check_results_close(compute_loss_and_gradients(device, model, batch, 2), expected, get_tolerance(device));

  // With epsilon = 1e3 the update is 100 times the clipped gradient. Clipping per micro-batch would change its
  // direction.
  constexpr OptimizerSettings kSgdLikeOptimizer{.learning_rate = 1e5,
                                                .lr_schedule = LrSchedule::constant,
                                                .epsilon = 1e3,
                                                .weight_decay = 0,
                                                .max_grad_norm = 0.1F};
  const auto run_clipped_step = [&](i64 micro_batch_size) {
    Trainer trainer(device, model, {3, 15, micro_batch_size}, kSgdLikeOptimizer, 1);
    const StepResult result = run_step(trainer, 1, batch);
    CHECK(result.gradient_norm > 2 * kSgdLikeOptimizer.max_grad_norm);
    return LossAndGradients{result.loss, read_parameters(trainer, &Parameter::master)};
  };
  check_results_close(run_clipped_step(1), run_clipped_step(0), get_tolerance(device));
}

NamedTensors train_four_steps(const Device& device, u64 seed) {
  const Model model = make_small_model(0.1F, 128, 300);
  Trainer trainer(device, model, {32, 128, 24}, kConstantLrOptimizer, seed);
  trainer.run_steps(
      1, 4,
      [&](i64 step) {
        return make_random_batch({32, 128}, 20, step);
      },
      [](const StepResult&) { return true; });
  return read_parameters(trainer, &Parameter::master);
}

void check_determinism(const Device& device) {
  const NamedTensors expected = train_four_steps(device, 1);
  CHECK((train_four_steps(device, 1) == expected));
  CHECK((train_four_steps(device, 2) != expected));
}

void check_skips_non_finite_update(const Device& device) {
  Trainer trainer(device, make_small_model(0), {2, 8}, kConstantLrOptimizer, 1);
  const std::vector<float> huge_values(32, 3e38F);
  trainer.get_executable().upload(trainer.get_program().parameters.get_all().back().master, std::span(huge_values));
  const NamedTensors before = read_parameters(trainer, &Parameter::master);
  CHECK_FALSE(std::isfinite(run_step(trainer, 1, make_random_batch({2, 8}, 65, 1)).gradient_norm));
  CHECK((read_parameters(trainer, &Parameter::master) == before));
}

void check_ema(const Device& device) {
  OptimizerSettings ema_settings = kConstantLrOptimizer;
  ema_settings.ema_decay = 0.5;
  Trainer baseline_trainer(device, make_small_model(0), {2, 8}, kConstantLrOptimizer, 1);
  Trainer trainer(device, make_small_model(0), {2, 8}, ema_settings, 1);
  NamedTensors expected;
  NamedTensors ema_weights;
  for (i64 step = 1; step <= 3; ++step) {
    for (Trainer* current_trainer : {&baseline_trainer, &trainer})
      run_step(*current_trainer, step, make_random_batch({2, 8}, 65, step));
    trainer.run_with_ema_weights([&] { ema_weights = read_parameters(trainer, &Parameter::master); });
    for (const auto& [name, values] : read_parameters(baseline_trainer, &Parameter::master)) {
      expected[name].resize(values.size());
      // With decay 0.5, the EMA weights of the three steps are 1/7, 2/7 and 4/7.
      for (size_t i = 0; i < values.size(); ++i)
        expected[name][i] += std::ldexp(values[i], static_cast<int>(step)) / 14;
    }
  }
  for (const auto& entry : expected)
    CHECK_MESSAGE(compute_relative_error(ema_weights[entry.first], entry.second) < 1e-6, entry.first);
  CHECK((read_parameters(trainer, &Parameter::master) == read_parameters(baseline_trainer, &Parameter::master)));
}

void run_on_gpu(void (*check)(const Device&)) {
  for (const DType precision : {DType::f32, DType::bf16}) {
    INFO(std::string(get_name(precision)));
    check(get_gpu_device(precision));
  }
}

}  // namespace

TEST_CASE("edge-case sequence lengths with dropout match the reference ops" * use_all_cores()) {
  check_matches_reference_ops(get_cpu_device());
}
GPU_TEST_CASE("edge-case sequence lengths with dropout match the reference ops") {
  run_on_gpu(check_matches_reference_ops);
}
TEST_CASE("the initial loss at hidden size 30 is near ln(vocab_size) and matches the reference ops") {
  check_initial_loss(get_cpu_device());
}
GPU_TEST_CASE("the initial loss at hidden size 30 is near ln(vocab_size) and matches the reference ops") {
  run_on_gpu(check_initial_loss);
}
TEST_CASE("changing a token does not change the logits at earlier positions") { check_causality(get_cpu_device()); }
GPU_TEST_CASE("changing a token does not change the logits at earlier positions") { run_on_gpu(check_causality); }
TEST_CASE("gradient accumulation over even or uneven micro-batches matches a single batch") {
  check_gradient_accumulation(get_cpu_device());
}
GPU_TEST_CASE("gradient accumulation over even or uneven micro-batches matches a single batch") {
  run_on_gpu(check_gradient_accumulation);
}
TEST_CASE("training is deterministic for a fixed seed" * use_all_cores()) { check_determinism(get_cpu_device()); }
GPU_TEST_CASE("training is deterministic for a fixed seed") { run_on_gpu(check_determinism); }
TEST_CASE("a non-finite gradient skips the weight update") { check_skips_non_finite_update(get_cpu_device()); }
GPU_TEST_CASE("a non-finite gradient skips the weight update") { run_on_gpu(check_skips_non_finite_update); }
TEST_CASE("the EMA matches its closed form and does not affect training") { check_ema(get_cpu_device()); }
GPU_TEST_CASE("the EMA matches its closed form and does not affect training") { run_on_gpu(check_ema); }

TEST_CASE("gradients match finite differences with dropout enabled") {
  const Batch batch = make_random_batch({3, 9}, 65, 3);
  Trainer trainer(get_cpu_device(), make_small_model(0.3F), {3, 9}, kFrozenOptimizer, 1);
  const Executable& executable = trainer.get_executable();
  for (const Parameter& parameter : trainer.get_program().parameters.get_all()) {
    run_step(trainer, 1, batch);
    const std::vector<float> weights = executable.download(parameter.master);
    const std::vector<float> gradient = executable.download(parameter.gradient);
    const double gradient_norm = std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    const auto compute_perturbed_loss = [&](double step_size) {
      std::vector<float> perturbed = weights;
      for (size_t i = 0; i < perturbed.size(); ++i)
        perturbed[i] += static_cast<float>(step_size * gradient[i] / gradient_norm);
      executable.upload(parameter.master, std::span(perturbed));
      return run_step(trainer, 1, batch).loss;
    };
    const double finite_difference = (compute_perturbed_loss(0.01) - compute_perturbed_loss(-0.01)) / 0.02;
    CHECK_MESSAGE(finite_difference / gradient_norm == doctest::Approx(1).epsilon(3e-3), parameter.name);
    compute_perturbed_loss(0);
  }
}

TEST_CASE("dropout masks have mean 1 and are uncorrelated across rows and columns and steps") {
  StepState state{.seed = 1};
  const DropoutMask first_mask({&state, 0, 0.25F}, 1);
  ++state.step;
  const DropoutMask second_mask({&state, 0, 0.25F}, 1);
  double mean = 0;
  std::array<double, 3> correlations{};
  constexpr int kMatrixSize = 600;
  for (int row = 0; row < kMatrixSize; ++row) {
    for (int column = 0; column < kMatrixSize; ++column) {
      const double factor =
          first_mask.get_scale(first_mask.get_row_seed(row), column) / double{kMatrixSize * kMatrixSize};
      mean += factor;
      correlations[0] += factor * first_mask.get_scale(first_mask.get_row_seed(row), column + 1);
      correlations[1] += factor * first_mask.get_scale(first_mask.get_row_seed(row + 1), column);
      correlations[2] += factor * second_mask.get_scale(second_mask.get_row_seed(row), column);
    }
  }
  CHECK(std::abs(mean - 1) < 0.005);
  for (const double correlation : correlations) CHECK(std::abs(correlation - 1) < 0.01);
}

TEST_CASE("initial weights have GPT-2 standard deviations and presets have GPT-2 parameter counts") {
  const Trainer trainer(get_cpu_device(), open_model("tiny"), {1, 1}, kFrozenOptimizer, 1);
  NamedTensors weights = read_parameters(trainer, &Parameter::master);
  const auto compute_stddev = [&](const char* name) {
    const std::vector<float>& values = weights[name];
    return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                     static_cast<double>(values.size()));
  };
  CHECK(compute_stddev("wte.weight") / 0.02 == doctest::Approx(1).epsilon(0.01));
  CHECK(compute_stddev("h.3.mlp.c_proj.weight") * std::sqrt(8) / 0.02 == doctest::Approx(1).epsilon(0.01));
  CHECK(compute_stddev("ln_f.weight") == 1);
  CHECK(compute_stddev("h.0.attn.c_attn.bias") == 0);

  const auto count_parameters = [](const char* preset) {
    return LogitsProgram(open_model(preset).config, {1, 1}, 0).parameters.count_elements();
  };
  CHECK(count_parameters("gpt2-124m") == 124'439'808);
  CHECK(count_parameters("gpt2-350m") == 354'823'168);
  CHECK(count_parameters("gpt2-774m") == 774'030'080);
  CHECK(count_parameters("gpt2-1558m") == 1'557'611'200);
}

TEST_CASE("the learning rate warms up and then decays to the minimum learning rate") {
  OptimizerSettings settings{.total_steps = 110, .warmup_steps = 10, .learning_rate = 1, .min_learning_rate = 0.2};
  CHECK(settings.get_learning_rate(1) == doctest::Approx(0.1));
  CHECK(settings.get_learning_rate(10) == doctest::Approx(1));
  CHECK(settings.get_learning_rate(35) == doctest::Approx(0.6 + 0.4 * std::sqrt(0.5)));
  CHECK(settings.get_learning_rate(110) == doctest::Approx(0.2));
  settings.lr_schedule = LrSchedule::linear;
  CHECK(settings.get_learning_rate(35) == doctest::Approx(0.8));
  settings.lr_schedule = LrSchedule::constant;
  CHECK(settings.get_learning_rate(110) == doctest::Approx(1));
  CHECK(OptimizerSettings{.total_steps = 1, .learning_rate = 1}.get_learning_rate(1) == 1);
}

TEST_CASE("the WSD schedule holds the peak learning rate until the decay phase") {
  const OptimizerSettings settings{
      .total_steps = 100, .warmup_steps = 10, .learning_rate = 1, .lr_schedule = LrSchedule::wsd, .decay_steps = 20};
  CHECK(settings.get_learning_rate(5) == 0.5);
  CHECK(settings.get_learning_rate(80) == 1);
  CHECK(settings.get_learning_rate(85) == 0.75);
  CHECK(settings.get_learning_rate(100) == 0);
}

TEST_CASE("a batch size schedule increases monotonically and sequence counts round up to steps") {
  for (u64 seed = 0; seed < 200; ++seed) {
    const auto get_random_int = [&](u64 index, i64 max_value) {
      return 1 + static_cast<i64>(random_bits(seed, index) % max_value);
    };
    const i64 batch_size = get_random_int(0, 600);
    const BatchSizeSchedule schedule{batch_size, get_random_int(1, batch_size), get_random_int(2, 40)};
    CHECK(schedule.get_batch_size(1) == schedule.initial_batch_size);
    CHECK(schedule.get_batch_size(schedule.warmup_steps + 1) == batch_size);
    const i64 step = get_random_int(3, 60);
    CHECK(schedule.get_batch_size(step) <= schedule.get_batch_size(step + 1));
    CHECK(schedule.compute_step_count(schedule.count_sequences_through(step)) == step);
    CHECK(schedule.compute_step_count(schedule.count_sequences_through(step) + 1) == step + 1);
  }
}

TEST_CASE("the learning rate scales with the batch size and beta2 does not") {
  const OptimizerSettings settings{.learning_rate = 1,
                                   .lr_schedule = LrSchedule::constant,
                                   .batch_size_schedule = {16, 4, 30},
                                   .lr_batch_scaling = LrBatchScaling::sqrt};
  CHECK(settings.get_learning_rate(10) == 0.5);
  CHECK(settings.get_learning_rate(11) == doctest::Approx(std::sqrt(0.5)));
  CHECK(settings.get_learning_rate(31) == 1);
  CHECK(settings.make_step_state(1).beta2 == settings.beta2);
}

GPU_TEST_CASE("42 identical sequences with over 2^31 logits match the loss and gradient of one sequence") {
  Model model = make_small_model(0, 32, 50257);
  model.config.max_seq_len = 1024;
  const Batch single_batch = make_random_batch({1, 1024}, 50257, 1);
  Batch repeated_batch{1024};
  for (int row = 0; row < 42; ++row) {
    repeated_batch.inputs.insert(repeated_batch.inputs.end(), single_batch.inputs.begin(), single_batch.inputs.end());
    repeated_batch.targets.insert(repeated_batch.targets.end(), single_batch.targets.begin(),
                                  single_batch.targets.end());
  }
  const Device& device = get_gpu_device(DType::bf16);
  check_results_close(compute_loss_and_gradients(device, model, repeated_batch),
                      compute_loss_and_gradients(device, model, single_batch), get_tolerance(device));
}

GPU_TEST_CASE("a batch of 65536 two-token sequences stays within the grid size limits") {
  const Batch batch = make_random_batch({65536, 2}, 65, 1);
  const Device& device = get_gpu_device(DType::bf16);
  check_results_close(compute_loss_and_gradients(device, make_small_model(0), batch),
                      compute_loss_and_gradients(get_cpu_device(), make_small_model(0), batch), get_tolerance(device));
}

}  // namespace kiln::test
