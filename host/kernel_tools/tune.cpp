#include "kernel_tools/tune.hpp"

#include <numeric>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "kernel_tools/check.hpp"
#include "kernel_tools/timing.hpp"

namespace kiln {
namespace {

constexpr double kMinImprovement = 0.01;

/// Runs `stage` unless `trial` is already discarded. If it throws, discards the trial with the message's first two
/// lines.
void run_trial_stage(TuneTrial& trial, const std::function<void()>& stage) {
  try {
    if (trial.discard_reason.empty()) stage();
  } catch (const Error& error) {
    const std::string message = error.what();
    trial.discard_reason = message.substr(0, message.find('\n', message.find('\n') + 1));
    std::replace(trial.discard_reason.begin(), trial.discard_reason.end(), '\n', ' ');
  }
}

}  // namespace

TuneResult tune_source(const Device& device, const std::string& source, const std::vector<CountedCase>& cases,
                       double warmup_seconds) {
  cuda::CudaBackend& backend = device.get_cuda_backend("tuning");
  const cuda::Compiler original_compiler = backend.get_compiler();
  TuneResult result;
  std::vector<TuneTrial>& trials = result.trials;
  for (cuda::TuningConfig& tuning :
       cuda::enumerate_tuning_configs(original_compiler.sources.get_files().at(source).text))
    trials.push_back({std::move(tuning)});

  // Compile all configurations in parallel to populate the kernel cache, which binding then reads.
  parallel_for(trials.size(), [&](size_t i) {
    cuda::Compiler compiler = original_compiler;
    compiler.sources = original_compiler.sources.copy_with_file(source, trials[i].tuning.text);
    for (const OpCase& op_case : cases) {
      for (const cuda::KernelSpec& kernel : get_case_kernels(op_case, device)) {
        if (kernel.source_path == source) run_trial_stage(trials[i], [&] { std::ignore = compiler.compile(kernel); });
      }
    }
  });
  const auto run_on_device = [&](TuneTrial& trial, const std::function<void()>& stage) {
    backend.set_sources(original_compiler.sources.copy_with_file(source, trial.tuning.text));
    run_trial_stage(trial, stage);
    with_error_context(trial.tuning.description, [&] { backend.synchronize(); });  // a GPU fault is unrecoverable
  };
  for (TuneTrial& trial : trials) {
    run_on_device(trial, [&] {
      for (const CountedCase& op_case : cases) {
        trial.seconds +=
            static_cast<double>(std::max<i64>(op_case.call_count, 1)) * time_case(device, op_case, warmup_seconds);
      }
    });
  }

  std::vector<OpCase> correctness_cases = filter_cases(
      enumerate_cases(collect_distinct_nodes(make_edge_case_workloads(device.fp8), {device.precision}, device.fp8),
                      device.variant_registry),
      {source}, device);
  correctness_cases.insert(correctness_cases.end(), cases.begin(), cases.end());
  std::vector<size_t> order(trials.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return trials[a].seconds < trials[b].seconds; });
  for (const size_t i : order) {
    if (trials[0].discard_reason.empty() && trials[i].seconds > (1 - kMinImprovement) * trials[0].seconds) break;
    run_on_device(trials[i], [&] {
      for (const CheckResult& check_result : check_cases(backend, correctness_cases)) {
        if (!check_result.error_message.empty())
          throw_runtime_error("incorrect results: {}", check_result.error_message);
      }
    });
    if (!trials[i].discard_reason.empty()) continue;
    result.best_index = i;
    break;
  }
  backend.set_sources(original_compiler.sources.copy_with_file(source, trials[result.best_index].tuning.text));
  return result;
}

}  // namespace kiln
