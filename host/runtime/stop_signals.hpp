#pragma once

namespace kiln {

/// Makes SIGINT, SIGTERM, SIGHUP and SIGPIPE request a graceful stop. A second SIGINT, at least one second later,
/// terminates the process. The first SIGINT prints `message` immediately, because the current step can take long.
void install_stop_signal_handlers(const char* message = "\nstopping\n");

bool is_stop_requested();

/// For commands with no state to save. The exception removes their temporary files, which termination by the signal
/// would leave behind.
void throw_if_stop_requested();

}  // namespace kiln
