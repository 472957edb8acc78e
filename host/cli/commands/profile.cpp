#include "kernel_tools/profile.hpp"

#include "base/json.hpp"
#include "cli/commands/commands.hpp"
#include "cli/options.hpp"

namespace kiln::cli {
namespace {

struct ProfileOptions {
  std::string model = "gpt2-124m";
  BatchShape shape;
  fs::path trace_path;
  DeviceSettings device;
  OptimizerKind optimizer_kind = OptimizerKind::adamw;
  bool json = false;
};

struct ProfileRow {
  std::string name;
  i64 op_count = 0;
  double seconds = 0;
  double min_seconds = 0;
};

/// Sums the ops' times by `get_group_name`. Rows are in order of first appearance.
std::vector<ProfileRow> group_ops(const Profile& profile,
                                  const std::function<std::string(const TimedCase&)>& get_group_name) {
  std::vector<ProfileRow> rows;
  std::map<std::string, size_t> row_indices;
  for (const TimedCase& op : profile.ops) {
    const auto [entry, is_new] = row_indices.emplace(get_group_name(op), rows.size());
    if (is_new) rows.push_back({entry->first});
    ProfileRow& row = rows[entry->second];
    ++row.op_count;
    row.seconds += op.seconds;
    row.min_seconds += profile.roofline.get_min_seconds(op.node.op);
  }
  return rows;
}

/// Returns a name without the layer index, such as "backward mlp.c_fc gemm/cublaslt".
std::string format_op_name(const TimedCase& op) {
  const std::string& label = op.node.label;
  const std::string local_label = label.starts_with("h.") ? label.substr(get_layer_name(op.node).size() + 1) : label;
  return fmt::format("{:8} {:12} {}", get_name(op.node.phase), local_label, op.get_name());
}

OrderedJson report_rows(const char* title, const std::vector<ProfileRow>& rows, double total_seconds,
                        bool print_table) {
  OrderedJson entries = OrderedJson::array();
  if (print_table)
    fmt::print("\n{:66} {:>5} {:>9} {:>6} {:>9} {:>6}\n", title, "ops", "ms", "% time", "ideal ms", "% peak");
  for (const ProfileRow& row : rows) {
    entries.push_back(
        {{"name", row.name}, {"ops", row.op_count}, {"ms", 1e3 * row.seconds}, {"floor_ms", 1e3 * row.min_seconds}});
    if (!print_table) continue;
    fmt::print("{:66} {:5} {:9.3f} {:5.1f}% {:9.3f} {:5.0f}%\n", row.name, row.op_count, 1e3 * row.seconds,
               100 * row.seconds / total_seconds, 1e3 * row.min_seconds, 100 * row.min_seconds / row.seconds);
  }
  return entries;
}

void run_profile(const ProfileOptions& options) {
  const Model model = open_model(options.model);
  const BatchShape shape = options.shape.resolve_for_model(model.config);
  const Device device = open_device(options.device);
  const Profile profile = profile_training_step(device, model, shape, options.optimizer_kind);
  const double total_seconds = group_ops(profile, [](const TimedCase&) { return ""; }).front().seconds;
  if (!options.json) {
    fmt::print("Step time: {:.3f} ms. Sum of the individually timed ops: {:.3f} ms.\n", 1e3 * profile.step_seconds,
               1e3 * total_seconds);
    fmt::print("Ideal times use the measured roofline: {:.4g} TFLOP/s and {:.0f} GB/s.\n",
               profile.roofline.flops_per_second / 1e12, profile.roofline.bytes_per_second / 1e9);
  }
  std::vector<ProfileRow> by_op = group_ops(profile, format_op_name);
  std::stable_sort(by_op.begin(), by_op.end(),
                   [](const ProfileRow& a, const ProfileRow& b) { return a.seconds > b.seconds; });
  const OrderedJson json = {
      {"device", device.name},
      {"step_ms", 1e3 * profile.step_seconds},
      {"total_ms", 1e3 * total_seconds},
      {"by_op", report_rows("By op", by_op, total_seconds, !options.json)},
      {"by_layer",
       report_rows("By layer", group_ops(profile, [](const TimedCase& op) { return get_layer_name(op.node); }),
                   total_seconds, !options.json)}};
  if (options.json) fmt::print("{}\n", serialize_json(json));
  if (!options.trace_path.empty()) write_file(options.trace_path, format_chrome_trace(profile));
}

void add_profile_command(Command& root) {
  Command& command =
      root.add_subcommand("profile", "Profile one training step by op and by layer, relative to the device's roofline",
                          "kiln profile --model gpt2-124m --batch 64 --trace step.json");
  auto& options = command.create_options<ProfileOptions>();
  add_model_option(command, options.model);
  add_shape_options(command, options.shape);
  add_optimizer_option(command, options.optimizer_kind);
  command.add_path("--trace", "FILE", "Also write a Perfetto trace to this file", options.trace_path);
  add_device_options(command, options.device);
  add_json_option(command, options.json);
  command.set_action([&options] { run_profile(options); });
}

const Registration profile_registration(90, add_profile_command);

}  // namespace
}  // namespace kiln::cli
