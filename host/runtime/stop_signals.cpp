#include "runtime/stop_signals.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <tuple>

#include "base/error.hpp"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;

/// Wrappers such as `timeout` forward a signal to both the process and its process group, so it can arrive twice.
constexpr std::chrono::seconds kDuplicateSignalWindow{1};

std::atomic<Clock::time_point> stop_request_time;
static_assert(decltype(stop_request_time)::is_always_lock_free);
std::atomic<const char*> interrupt_message;

void handle_stop_signal(int signal) {
  Clock::time_point first_request_time;
  const Clock::time_point now = Clock::now();
  const bool is_first = stop_request_time.compare_exchange_strong(first_request_time, now);
  if (is_first && signal == SIGINT)
    std::ignore = write(STDERR_FILENO, interrupt_message, std::strlen(interrupt_message));
  if (is_first || signal != SIGINT || now - first_request_time < kDuplicateSignalWindow) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

}  // namespace

void install_stop_signal_handlers(const char* message) {
  interrupt_message = message;
  std::signal(SIGINT, handle_stop_signal);
  std::signal(SIGTERM, handle_stop_signal);
  for (const int signal : {SIGHUP, SIGPIPE}) {
    // Stays ignored under `nohup`.
    if (std::signal(signal, SIG_IGN) != SIG_IGN) std::signal(signal, handle_stop_signal);
  }
}

bool is_stop_requested() { return stop_request_time.load() != Clock::time_point(); }

void throw_if_stop_requested() {
  if (is_stop_requested()) throw_runtime_error("interrupted; no output was written");
}

}  // namespace kiln
