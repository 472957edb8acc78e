#include "distributed/launcher.hpp"

#include <omp.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "base/clock.hpp"
#include "distributed/tcp_coordinator.hpp"

namespace kiln {
namespace {

/// Forwards signals to the ranks, kills those that outlive the job, and exits with the exit code of rank 0.
[[noreturn]] void supervise_ranks(std::map<pid_t, i64> running_ranks, const sigset_t& signals, double timeout_seconds) {
  const auto signal_all_ranks = [&](int signal) {
    for (const auto& [pid, rank] : running_ranks) kill(pid, signal);
  };
  int exit_code = Error::failure;
  std::optional<Stopwatch> shutdown_timer;
  bool should_kill = false;
  while (!running_ranks.empty()) {
    constexpr timespec kPollInterval{0, 100'000'000};
    if (const int signal = sigtimedwait(&signals, nullptr, &kPollInterval); signal > 0 && signal != SIGCHLD)
      signal_all_ranks(signal);
    for (int wait_status = 0; const auto terminated = running_ranks.extract(waitpid(-1, &wait_status, WNOHANG));) {
      const bool is_root = terminated.mapped() == 0;
      if (WIFSIGNALED(wait_status) && !should_kill) {
        log_info("kiln: rank {} was terminated by a signal: {}", terminated.mapped(), strsignal(WTERMSIG(wait_status)));
      }
      if (is_root && WIFEXITED(wait_status)) exit_code = WEXITSTATUS(wait_status);
      if (!shutdown_timer && (is_root || wait_status != 0)) shutdown_timer.emplace();
      should_kill = should_kill || (is_root && wait_status != 0);
    }
    should_kill = should_kill || (shutdown_timer && shutdown_timer->get_elapsed_seconds() > timeout_seconds);
    if (should_kill) signal_all_ranks(SIGKILL);
  }
  std::exit(exit_code);
}

/// Forks `world_size` processes and returns the rank in each. The parent supervises them and does not return.
i64 fork_ranks(i64 world_size, double timeout_seconds, std::optional<Socket>& listener) {
  sigset_t signals;
  sigset_t previous_mask;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) sigaddset(&signals, signal);
  std::signal(SIGCHLD, SIG_DFL);  // with SIGCHLD ignored, waitpid would report no exit statuses
  sigprocmask(SIG_BLOCK, &signals, &previous_mask);
  const pid_t parent_pid = getpid();
  std::map<pid_t, i64> running_ranks;
  for (i64 rank = 0; rank < world_size; ++rank) {
    const pid_t child_pid = fork();
    if (child_pid < 0) throw_runtime_error("cannot start rank {}: {}", rank, get_errno_message());
    if (child_pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent_pid) _exit(Error::failure);
      sigprocmask(SIG_SETMASK, &previous_mask, nullptr);
      return rank;
    }
    running_ranks[child_pid] = rank;
    listener.reset();  // only rank 0, the first child, keeps the listening socket
  }
  supervise_ranks(std::move(running_ranks), signals, timeout_seconds);
}

std::optional<Error> catch_error(const std::function<void()>& function) {
  try {
    function();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error(Error::failure, error.what());
  }
}

}  // namespace

void run_distributed(const LauncherSettings& settings, const std::function<void(ProcessGroup&)>& job) {
  std::optional<RankConfig> rank_config = read_launcher_rank_config(settings.rendezvous_address);
  if (rank_config && settings.local_rank_count > 0) {
    throw_invalid_input("--gpus starts ranks, but a launcher has already started {}; omit --gpus",
                        rank_config->world_size);
  }
  if (!rank_config && !settings.rendezvous_address.empty()) {
    throw_invalid_input("--meet requires multiple ranks started by mpirun, srun or torchrun; omit --meet");
  }
  std::optional<Socket> listener;
  if (settings.local_rank_count > 1) {
    listener = Socket::listen(true, 0);
    rank_config = {
        .world_size = settings.local_rank_count, .port = listener->get_port(), .job_id = std::to_string(getpid())};
    rank_config->rank = rank_config->local_rank =
        fork_ranks(settings.local_rank_count, settings.timeout_seconds / 2, listener);
    if (!get_env("OMP_NUM_THREADS")) {
      omp_set_num_threads(std::max(omp_get_max_threads() / static_cast<int>(settings.local_rank_count), 1));
    }
  }
  if (!rank_config) return job(ProcessGroup::get_single_process_group());

  static TcpCoordinator& coordinator = *new TcpCoordinator(*rank_config, settings.timeout_seconds);
  ProcessGroup process_group(*rank_config, &coordinator);
  // Silence stderr on nonzero ranks: their progress output duplicates that of rank 0, which also reports their errors.
  if (std::FILE* const null_stream = process_group.is_root() ? nullptr : std::fopen("/dev/null", "we"))
    stderr = null_stream;
  const std::optional<Error> error = catch_error([&] {
    coordinator.rendezvous(std::move(listener));
    process_group.check_equal_across_ranks({{"the kiln version", KILN_VERSION}});
    job(process_group);
    process_group.gather({});
  });
  if (!process_group.is_root()) coordinator.wait_for_exit_status(error);
  coordinator.broadcast_exit_status(error ? error->get_status() : 0);
  if (error) throw Error(*error);
}

}  // namespace kiln
