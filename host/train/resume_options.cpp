#include "train/resume_options.hpp"

#include "runtime/model_files.hpp"

namespace kiln {
namespace {

void check_model_matches_saved(const std::string& model_name, const SavedRun& saved_run) {
  const Model requested_model = open_model(model_name);
  if (requested_model.config != open_model(saved_run.checkpoint_directory).config) {
    throw_invalid_input("cannot resume: the model config of --model {} differs from the run's; omit --model",
                        model_name);
  }
  if (requested_model.weights && model_name != saved_run.state.format_option("model")) {
    throw_invalid_input("cannot resume: --model is {}, but the run started from {}; omit --model", model_name,
                        saved_run.state.format_option("model"));
  }
}

}  // namespace

OptionValues get_inherited_options(const SavedRun& saved_run, const OptionTable& table, i64 world_size) {
  const OptionValues& explicit_options = table.get_specified_values();
  OptionValues options = saved_run.state.options;
  // Drop the GPU index, which would put all ranks on the same GPU.
  if (world_size > 1 && saved_run.state.format_option("device").starts_with("cuda:")) options["device"] = {"cuda"};
  if (explicit_options.contains("device") &&
      explicit_options.at("device").front() != saved_run.state.format_option("device")) {
    table.erase_flagged(options, Option::device_specific);
  }
  if (!saved_run.checkpoint_directory.empty()) {
    options.erase("tokenizer");  // The checkpoint contains the tokenizer.
    if (explicit_options.contains("model")) check_model_matches_saved(explicit_options.at("model").front(), saved_run);
  }
  if (saved_run.state.working_directory == fs::current_path()) return options;
  for (auto& [key, values] : options) {
    const Option* const option = table.find_option(key);
    if (option == nullptr || !option->has_any_flag(Option::path)) continue;
    for (std::string& path : values) {
      // Resolve against the original working directory. If nothing exists there, assume the files moved with the run.
      const fs::path original_path = saved_run.state.working_directory / path;
      std::error_code ignored_error;
      if (fs::exists(original_path, ignored_error) || !expand_glob(original_path).empty()) path = original_path;
    }
  }
  return options;
}

RunDirectory::ExistingRunPolicy get_existing_run_policy(const TrainSettings& settings) {
  using Policy = RunDirectory::ExistingRunPolicy;
  if (settings.resume && settings.overwrite)
    throw_invalid_input("--resume and --overwrite are mutually exclusive; use one of them");
  return settings.resume ? Policy::resume : settings.overwrite ? Policy::overwrite : Policy::reject;
}

void inherit_options(OptionTable& table, TrainSettings& settings, const RunDirectory& run_directory, i64 world_size) {
  if (run_directory.get_saved_run()) {
    table.apply_defaults(get_inherited_options(*run_directory.get_saved_run(), table, world_size));
  } else if (settings.resume) {
    // A requeued job can always pass --resume, but a mistyped --out must not start a run on the default data.
    if (settings.data_paths.empty())
      throw_invalid_input("{} contains no run to resume; specify the run directory with --out",
                          run_directory.get_path().string());
    log_info("{} contains no run to resume; starting a new run", run_directory.get_path().string());
  }
  settings.explicit_options = table.get_specified_values();
  table.erase_flagged(settings.explicit_options, Option::transient);
  for (const Option& option : table.get_options()) {
    if (option.has_any_flag(Option::per_rank)) settings.per_rank_options.insert(option.get_key());
  }
}

}  // namespace kiln
