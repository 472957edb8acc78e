#include "base/error.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/commands/commands.hpp"
#include "cli/distributed_options.hpp"
#include "cli/options.hpp"
#include "train/resume_options.hpp"
#include "train/train_inputs.hpp"

namespace kiln::cli {
namespace {

struct PlanOptions {
  TrainSettings train;
  DeviceSettings device;
  LauncherSettings launch;
  bool json = false;
};

/// Explains why `selected_variant` runs `op`: why each higher-priority variant is unsupported or, if there is none,
/// which supported variants have lower priority.
std::string explain_variant_choice(const Op& op, std::string_view selected_variant, const VariantRegistry& registry) {
  std::string skipped_variants;
  std::string alternatives;
  bool found_selected = false;
  for (const VariantSupport& support : registry(op)) {
    if (support.variant == selected_variant) {
      found_selected = true;
    } else if (!found_selected) {
      skipped_variants +=
          fmt::format("{}{} {}", skipped_variants.empty() ? "" : "; ", support.variant, support.unsupported_reason);
    } else if (support.unsupported_reason.empty()) {
      alternatives += fmt::format("{}{}", alternatives.empty() ? "preferred over " : ", ", support.variant);
    }
  }
  if (!skipped_variants.empty()) return skipped_variants;
  return alternatives.empty() ? "only supported variant" : alternatives;
}

OrderedJson describe_plan(const TrainingPlan& training_plan, const Device& device) {
  const auto& [training_program, plan] = training_plan;
  OrderedJson ops = OrderedJson::array();
  for (const GraphId graph_id : {training_program.single_micro_step, training_program.optimizer_step}) {
    const std::vector<OpNode>& nodes = training_program.program.get_graph(graph_id).nodes;
    for (size_t i = 0; i < nodes.size(); ++i) {
      const std::string_view variant = plan.nodes[graph_id.get_index()][i].variant;
      ops.push_back({{"label", nodes[i].label},
                     {"op", get_name(nodes[i].op)},
                     {"variant", variant},
                     {"why", explain_variant_choice(nodes[i].op, variant, device.variant_registry)},
                     {"operands", format_operands(nodes[i].op)}});
    }
  }
  OrderedJson memory;
  for (const Buffer& buffer : training_program.program.buffers) {
    if (buffer.lifetime == Lifetime::persistent) memory[buffer.name] = buffer.bytes;
  }
  memory["activations"] = plan.scratch_bytes;
  memory["total"] = plan.get_total_bytes();
  if (device.backend) memory["free"] = device.backend->get_free_bytes();
  return {{"device", device.name},
          {"precision", device.get_precision_name()},
          {"parameters", training_program.parameters.count_elements()},
          {"micro_batch", training_program.batch_inputs.batch_size},
          {"recomputes", get_name(training_program.recompute_level)},
          {"sent_bytes", training_program.count_bytes_sent()},
          {"ops", ops},
          {"memory_bytes", memory}};
}

void print_plan(const OrderedJson& plan) {
  const auto get_string = [](const OrderedJson& value) { return value.get<std::string>(); };
  for (const OrderedJson& op : plan["ops"]) {
    fmt::print("{:18} {:30} {:40} {}\n", get_string(op["label"]), get_string(op["op"]),
               fmt::format("{} ({})", get_string(op["variant"]), get_string(op["why"])), get_string(op["operands"]));
  }
  fmt::print("\n{} ops, {} parameters, {} per micro-batch, activation recomputation: {}\n\n", plan["ops"].size(),
             format_count(plan["parameters"]), pluralize(plan["micro_batch"], "sequence"),
             get_string(plan["recomputes"]));
  if (plan["sent_bytes"] > 0)
    fmt::print("Each rank sends {} per step. Memory on rank 0:\n", format_bytes(plan["sent_bytes"]));
  for (const auto& item : plan["memory_bytes"].items())
    fmt::print("{:24} {:>12}\n", item.key(), format_bytes(item.value()));
}

/// Opens the run directory read-only, so that a run in progress can also be planned.
RunDirectory open_run_directory(const TrainSettings& settings) {
  const bool is_resuming = get_existing_run_policy(settings) == RunDirectory::ExistingRunPolicy::resume;
  return is_resuming ? RunDirectory(settings.output_directory, RunDirectory::ExistingRunPolicy::inspect)
                     : RunDirectory(fs::path());
}

void run_plan(Command& command, PlanOptions& options) {
  constexpr i64 kAssumedSequencesPerEpoch = i64{1} << 20;  // `plan` does not read the data
  const i64 world_size = std::max<i64>(options.launch.local_rank_count, 1);
  const RunDirectory run_directory = open_run_directory(options.train);
  inherit_options(command, options.train, run_directory, world_size);
  std::optional<SavedRun> saved_run = run_directory.get_saved_run();
  // Without the data, --epochs cannot be converted to steps and validated against the saved progress.
  if (saved_run && options.train.epoch_count) saved_run->state.progress = {};
  const Model model = open_initial_model(options.train, saved_run);
  const ResolvedTrainConfig train_config =
      resolve_train_config(options.train, model, kAssumedSequencesPerEpoch, saved_run);
  Device device = open_device(options.device);
  device.data_parallel_config.world_size = world_size;
  const TrainingPlan training_plan = plan_training(model.config, train_config.batch_shape, device, options.train.seed,
                                                   train_config.optimizer_settings);
  const OrderedJson plan = describe_plan(training_plan, device);
  if (options.json) {
    fmt::print("{}\n", serialize_json(plan));
  } else {
    print_plan(plan);
  }
  if (device.backend && training_plan.plan.get_total_bytes() > device.backend->get_free_bytes())
    log_info("the plan does not fit in the device's free memory");
}

void add_plan_command(Command& root) {
  Command& command =
      root.add_subcommand("plan", "Dry run: show the ops, kernel variants and memory that train would use",
                          "kiln plan --model gpt2-124m --batch 64 --arch sm_90");
  auto& options = command.create_options<PlanOptions>();
  add_train_options(command, options.train);
  command.add_config_option();
  add_device_options(command, options.device);
  add_arch_option(command, options.device);
  add_distributed_options(command, options.launch, options.device);
  add_json_option(command, options.json);
  command.set_action([&command, &options] { run_plan(command, options); });
}

const Registration plan_registration(70, add_plan_command);

}  // namespace
}  // namespace kiln::cli
