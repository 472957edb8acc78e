// Parity with transformers and PyTorch. Both backends run the same op graph, so only an independent implementation can
// validate that graph.
#include "base/json.hpp"
#include "support/model_utils.hpp"

namespace kiln::test {
namespace {

/// Maximum relative errors. `update` applies to the change in each weight tensor over ten steps.
struct Tolerances {
  double logits, loss, gradient, update;
};

constexpr Tolerances kFp32Tolerances{.logits = 1e-5, .loss = 1e-5, .gradient = 2e-5, .update = 2e-4};
constexpr Tolerances kBf16Tolerances{.logits = 2e-2, .loss = 3e-3, .gradient = 4e-2, .update = 6e-2};

std::vector<float> subtract_vectors(std::vector<float> a, const std::vector<float>& b) {
  std::transform(a.begin(), a.end(), b.begin(), a.begin(), std::minus());
  return a;
}

void check_parity_case(const fs::path& directory, const Device& device, const Tolerances& tolerances) {
  const Model model = open_model(directory);
  const SafetensorsFile file(directory / "expected.safetensors");
  const auto read_expected = [&](const std::string& name) { return file.get_tensors().at(name).to_floats(); };
  const Shape shape = file.get_tensors().at("tokens").shape;  // [step_count, batch_size, seq_len + 1]
  const std::vector<float> tokens = read_expected("tokens");
  const auto get_batch = [&](i64 step) {
    Batch batch{shape[2] - 1};
    for (i64 row = (step - 1) * shape[1]; row < step * shape[1]; ++row) {
      batch.append_sequence(std::vector<i32>(tokens.begin() + row * shape[2], tokens.begin() + (row + 1) * shape[2]));
    }
    return batch;
  };
  Tolerances max_errors{};
  const auto check_error = [&](double Tolerances::*metric, const std::string& name, double error) {
    CHECK_MESSAGE(error <= tolerances.*metric, directory.filename().string(), " ", name);
    max_errors.*metric = std::max(max_errors.*metric, error);
  };
  check_error(&Tolerances::logits, "logits",
              compute_relative_error(compute_logits(device, model, get_batch(1)), read_expected("logits")));

  OptimizerSettings optimizer{.learning_rate = read_expected("lr")[0],
                              .lr_schedule = LrSchedule::constant,
                              .beta1 = read_expected("beta1")[0],
                              .beta2 = read_expected("beta2")[0],
                              .epsilon = read_expected("epsilon")[0],
                              .weight_decay = read_expected("weight_decay")[0],
                              .max_grad_norm = read_expected("clip")[0]};
  if (file.get_tensors().contains("muon_lr")) {
    optimizer.use_muon = true;
    optimizer.muon_learning_rate = read_expected("muon_lr")[0];
    optimizer.muon_momentum = read_expected("muon_momentum")[0];
  }
  Trainer trainer(device, model, {shape[1], shape[2] - 1}, optimizer, 1);
  NamedTensors initial_weights = read_parameters(trainer, &Parameter::master);
  for (i64 step = 1; step <= shape[0]; ++step) {
    const StepResult result = run_step(trainer, step, get_batch(step));
    check_error(&Tolerances::loss, "loss", std::abs(result.loss / read_expected("losses")[step - 1] - 1));
    check_error(&Tolerances::gradient, "norm", std::abs(result.gradient_norm / read_expected("norms")[step - 1] - 1));
    if (step > 1) continue;
    for (const auto& [name, gradient] : read_parameters(trainer, &Parameter::gradient)) {
      check_error(&Tolerances::gradient, name, compute_relative_error(gradient, read_expected("gradient." + name)));
    }
  }
  for (const auto& [name, weights] : read_parameters(trainer, &Parameter::master)) {
    check_error(&Tolerances::update, name,
                compute_relative_error(subtract_vectors(weights, initial_weights[name]),
                                       subtract_vectors(read_expected("trained." + name), initial_weights[name])));
  }
  const auto is_gradient = [](const auto& entry) { return entry.first.starts_with("gradient."); };
  CHECK(std::count_if(file.get_tensors().begin(), file.get_tensors().end(), is_gradient) ==
        std::ssize(initial_weights));
  fmt::print("{} {} {}: logits {:.1e}, loss {:.1e}, gradients {:.1e}, updates {:.1e}\n", device.backend->get_name(),
             get_name(device.precision), directory.filename().string(), max_errors.logits, max_errors.loss,
             max_errors.gradient, max_errors.update);
}

void check_all_parity_cases(const Device& device, const Tolerances& tolerances,
                            const char* fixture_group = "transformers") {
  const std::vector<fs::path> cases = expand_glob(get_fixtures_directory() / fixture_group / "*");
  REQUIRE(cases.size() >= 2);
  for (const fs::path& directory : cases) check_parity_case(directory, device, tolerances);
}

}  // namespace

TEST_CASE("logits and loss and gradients and ten optimizer steps match transformers" * use_all_cores()) {
  check_all_parity_cases(get_cpu_device(), kFp32Tolerances);
}
GPU_TEST_CASE("fp32 training matches transformers") {
  check_all_parity_cases(get_gpu_device(DType::f32), kFp32Tolerances);
}
GPU_TEST_CASE("bf16 training matches transformers") {
  check_all_parity_cases(get_gpu_device(DType::bf16), kBf16Tolerances);
}

TEST_CASE("architecture options and Muon match PyTorch" * use_all_cores()) {
  check_all_parity_cases(get_cpu_device(), kFp32Tolerances, "modern");
}
GPU_TEST_CASE("architecture options and Muon match PyTorch") {
  check_all_parity_cases(get_gpu_device(DType::f32), kFp32Tolerances, "modern");
  check_all_parity_cases(get_gpu_device(DType::bf16), kBf16Tolerances, "modern");
}

TEST_CASE("every activation and its derivative match transformers including for large |x|") {
  const Json expected = read_json_object(get_fixtures_directory() / "activations.json");
  CHECK(expected.size() == std::size(kActivationNames) + 1);
  for (const ActivationName& entry : kActivationNames) {
    for (size_t i = 0; i < expected["inputs"].size(); ++i) {
      const float x = expected["inputs"][i];
      INFO(std::string(entry.name), " at ", x);
      const ActivationResult result = apply_activation(entry.activation, x);
      CHECK(result.value == doctest::Approx(expected.at(entry.name)["values"][i].get<double>()).epsilon(2e-6));
      CHECK(result.derivative == doctest::Approx(expected.at(entry.name)["slopes"][i].get<double>()).epsilon(2e-6));
    }
  }
}

TEST_CASE("saving a loaded transformers model reproduces its tensors byte for byte") {
  for (const fs::path& directory : expand_glob(get_fixtures_directory() / "transformers/*")) {
    const Model model = open_model(directory);
    const Trainer trainer(get_cpu_device(), model, {1, 1}, {}, 1);
    const TemporaryDirectory temp_dir;
    save_model(temp_dir.get_path(), model.config, trainer.get_program().parameters, trainer.get_executable(), nullptr);
    const Model saved = open_model(temp_dir.get_path());
    CHECK(saved.config == model.config);
    CHECK(saved.weights->get_tensors().size() == model.weights->get_tensors().size());
    for (const auto& entry : model.weights->get_tensors()) {
      const bool is_identical = saved.weights->get_tensors().at(entry.first).bytes == entry.second.bytes;
      CHECK_MESSAGE(is_identical, entry.first);
    }
  }
}

}  // namespace kiln::test
