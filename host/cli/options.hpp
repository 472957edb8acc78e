// Options shared by several commands.
#pragma once

#include "cli/command.hpp"
#include "runtime/device_settings.hpp"
#include "train/train_options.hpp"

namespace kiln::cli {

void add_device_options(Command& command, DeviceSettings& settings);
void add_inference_options(Command& command, DeviceSettings& settings);
void add_arch_option(Command& command, DeviceSettings& settings);
void add_json_option(Command& command, bool& json);

}  // namespace kiln::cli
