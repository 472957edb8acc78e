#pragma once

#include "cli/command.hpp"
#include "distributed/launcher.hpp"
#include "runtime/device_settings.hpp"

namespace kiln::cli {

inline void add_distributed_options(Command& command, LauncherSettings& launch, DeviceSettings& device) {
  command.begin_section("Distributed training");
  command
      .add_number("--gpus", {1, kMaxWorldSize},
                  "Number of ranks to launch on this node; omit under mpirun, srun or torchrun",
                  launch.local_rank_count)
      .add_flags(Option::transient);
  command.add_choice("--exchange", "Gradient communication format: fp32, bf16 or 1bit (default: fp32)",
                     {kGradientReduceDTypeNames.begin(), kGradientReduceDTypeNames.end()},
                     device.data_parallel_config.reduce_dtype);
  command.add_number("--bucket-mib", {1e-3, 1e6}, "Gradient bucket size in MiB, measured in fp32",
                     device.data_parallel_config.bucket_mib);
  command
      .add_text("--meet", "HOST[:PORT]", "Rendezvous address of rank 0 (default: from the launcher's environment)",
                launch.rendezvous_address)
      .add_flags(Option::transient);
  command
      .add_number("--rank-timeout", {1, 1e5}, "Abort the job if a rank does not respond for this many seconds",
                  launch.timeout_seconds)
      .add_flags(Option::transient);
}

}  // namespace kiln::cli
