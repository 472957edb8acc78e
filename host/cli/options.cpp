#include "cli/options.hpp"

namespace kiln::cli {

void add_device_options(Command& command, DeviceSettings& settings) {
  command.begin_section("Device");
  command.add_text("--device", "D", "Device: auto, cpu, cuda or cuda:N", settings.device).add_flags(Option::per_rank);
  command
      .add_text("--precision", "P",
                "Compute precision: fp32, bf16, or fp8 for training only (default: bf16 if the GPU supports it, "
                "otherwise fp32)",
                settings.precision)
      .add_flags(Option::device_specific);
  // Not add_path(): an empty value is valid, as it is for KILN_KERNELS, and saved runs store the value unchanged.
  command
      .add_text("--kernels", "DIR",
                "Directory of files that override the embedded kernel sources (or set KILN_KERNELS)",
                [&settings](const std::string& directory) { settings.kernels.override_directory = directory; })
      .add_flags(Option::path | Option::per_rank);
  command
      .add_number("--memory-limit", {0, 1e6}, "Maximum device memory to use, in GiB (default: all free memory)",
                  settings.memory_limit_gib)
      .add_flags(Option::per_rank);
  command
      .add_list("--variant", "NAME", "Kernel variants to prefer; `kiln plan` lists them",
                settings.kernels.preferred_variants)
      .add_flags(Option::device_specific);
}

void add_inference_options(Command& command, DeviceSettings& settings) {
  settings.is_training = false;
  command.add_flag("--int8", "Quantize the weights to int8 to reduce memory traffic during generation", settings.int8);
}

void add_arch_option(Command& command, DeviceSettings& settings) {
  command.add_text("--arch", "sm_NN", "Target GPU architecture, such as sm_90; requires no GPU", settings.architecture);
}

void add_json_option(Command& command, bool& json) {
  command.begin_section();
  command.add_flag("--json", "Print the result as a single JSON document", json).add_flags(Option::transient);
}

}  // namespace kiln::cli
