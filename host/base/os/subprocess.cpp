#include "base/os/subprocess.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/error.hpp"

namespace kiln {

SubprocessResult run_subprocess(const std::vector<std::string>& arguments, const std::function<bool()>& should_stop) {
  constexpr size_t kMaxOutputBytes = size_t{1} << 20;
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);

  std::array<int, 2> pipe_fds{};
  if (pipe2(pipe_fds.data(), O_CLOEXEC) != 0) throw_runtime_error("cannot create a pipe: {}", get_errno_message());
  // Unlike fork, vfork does not copy the page tables, which is slow in a large process.
  const pid_t child_pid = vfork();  // NOLINT(*-vfork)
  if (child_pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(pipe_fds[1], STDOUT_FILENO);
    dup2(pipe_fds[1], STDERR_FILENO);
    execv(argv[0], argv.data());
    _exit(127);
  }
  close(pipe_fds[1]);
  if (child_pid < 0) {
    close(pipe_fds[0]);
    throw_runtime_error("cannot start {}: {}", arguments[0], get_errno_message());
  }

  SubprocessResult result;
  std::array<char, 4096> buffer{};
  for (pollfd poll_request{pipe_fds[0], POLLIN, 0};;) {
    if (should_stop()) {
      result.termination = SubprocessResult::canceled;
      kill(child_pid, SIGKILL);
      break;
    }
    if (poll(&poll_request, 1, 20) <= 0) continue;
    const ssize_t read_bytes = read(pipe_fds[0], buffer.data(), buffer.size());
    if (read_bytes == 0) break;
    if (read_bytes > 0 && result.output.size() < kMaxOutputBytes) result.output.append(buffer.data(), read_bytes);
  }
  close(pipe_fds[0]);
  int status = 0;
  while (waitpid(child_pid, &status, 0) < 0 && errno == EINTR) {
  }
  if (result.termination != SubprocessResult::canceled && WIFSIGNALED(status))
    result.termination = SubprocessResult::signaled;
  result.code = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status);
  return result;
}

}  // namespace kiln
