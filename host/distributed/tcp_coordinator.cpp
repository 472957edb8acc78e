#include "distributed/tcp_coordinator.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "base/clock.hpp"
#include "base/os/files.hpp"

namespace kiln {
namespace {

enum MessageType : char {
  handshake = 'H',
  data = 'D',
  heartbeat = 'B',
  invalid_input_error = 'R',
  runtime_failure = 'F',
  exit_status = 'E'
};

// Durations, as multiples of timeout_seconds_.
constexpr double kHeartbeatIntervalFactor = 0.1;
constexpr double kRendezvousTimeoutFactor = 2;
constexpr double kShutdownTimeoutFactor = 1.0 / 3;  // lets the main thread finish a checkpoint and exit after an error
constexpr double kProgressTimeoutFactor = 20;

constexpr double kPollIntervalSeconds = 0.05;
constexpr double kHandshakeTimeoutSeconds = 2;
constexpr size_t kMaxHandshakeBytes = 4096;
constexpr size_t kMaxMessageBytes = size_t{1} << 40;

void sleep_seconds(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

std::string format_process_name(i64 rank) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("rank {} (process {} on {})", rank, getpid(), host.data());
}

/// Writes to the file descriptor directly, because nonzero ranks redirect the `stderr` stream to /dev/null.
void print_error(const Error& error) { dprintf(STDERR_FILENO, "kiln: %s\n", error.what()); }

/// Exits without running destructors, which could block on a GPU that is waiting for the failed rank.
[[noreturn]] void exit_with_error(const Error& error) {
  print_error(error);
  _exit(error.get_status());
}

}  // namespace

bool TcpCoordinator::PeerConnection::send(char type, std::string_view bytes) {
  const std::lock_guard lock(send_mutex);
  return socket.send(type, bytes);
}

void TcpCoordinator::rendezvous(std::optional<Socket> listener) {
  if (rank_config_.rank > 0) {
    try {
      return connect_to_root();
    } catch (const Error& error) {
      exit_with_error(error);  // not connected to rank 0, which would otherwise report the error
    }
  }
  accept_peers(listener ? *listener : Socket::listen(rank_config_.is_local(), rank_config_.port));
  std::thread([this] { run_watchdog(); }).detach();
}

void TcpCoordinator::accept_peers(const Socket& listener) {
  const std::string prefix = rank_config_.job_id + "\n";
  for (const Stopwatch timer; std::ssize(connections_) + 1 < rank_config_.world_size;) {
    if (timer.get_elapsed_seconds() > kRendezvousTimeoutFactor * timeout_seconds_) {
      std::vector<i64> missing_ranks;
      for (i64 rank = 1; rank < rank_config_.world_size; ++rank) {
        if (!connections_.contains(rank)) missing_ranks.push_back(rank);
      }
      throw_runtime_error("rank {} did not connect to port {} within {} s; check --meet, or increase --rank-timeout",
                          fmt::join(missing_ranks, ", "), listener.get_port(),
                          kRendezvousTimeoutFactor * timeout_seconds_);
    }
    const std::optional<Socket> socket = listener.accept();
    if (!socket) continue;
    socket->set_timeout(kHandshakeTimeoutSeconds);
    Socket::Message message;
    try {
      message = socket->receive(kMaxHandshakeBytes);
    } catch (const Error&) {
      continue;  // the peer is not a kiln process
    }
    if (message.type != handshake || !message.payload.starts_with(prefix)) continue;  // the peer belongs to another job
    const auto rank = read_value<i64>(message.payload, prefix.size());
    if (rank < 1 || rank >= rank_config_.world_size || message.payload.size() < prefix.size() + sizeof rank) continue;
    if (connections_.contains(rank))
      throw_invalid_input("two processes connected as rank {}; give each job its own port with --meet", rank);
    add_connection(rank, message.payload.substr(prefix.size() + sizeof rank), *socket);
  }
}

void TcpCoordinator::connect_to_root() {
  for (const Stopwatch timer; timer.get_elapsed_seconds() < kRendezvousTimeoutFactor * timeout_seconds_;
       sleep_seconds(kPollIntervalSeconds)) {
    if (const auto socket = Socket::connect(rank_config_.host, rank_config_.port)) {
      const i64 rank = rank_config_.rank;
      socket->send(handshake, fmt::format("{}\n{}{}", rank_config_.job_id, to_byte_view(std::span(&rank, 1)),
                                          format_process_name(rank)));
      return add_connection(0, "rank 0", *socket);
    }
  }
  throw_runtime_error("cannot connect to rank 0 at {}:{} within {} s; check --meet, or increase --rank-timeout",
                      rank_config_.host, rank_config_.port, kRendezvousTimeoutFactor * timeout_seconds_);
}

void TcpCoordinator::add_connection(i64 rank, const std::string& name, const Socket& socket) {
  socket.set_timeout(timeout_seconds_);
  PeerConnection& connection = connections_.try_emplace(rank, name, socket).first->second;
  std::thread([this, &connection] { run_receive_loop(connection); }).detach();
  std::thread([this, &connection] {
    while (connection.send(heartbeat, {})) sleep_seconds(kHeartbeatIntervalFactor * timeout_seconds_);
  }).detach();
}

void TcpCoordinator::run_receive_loop(PeerConnection& connection) {
  try {
    for (;;) {
      auto [type, payload] = connection.socket.receive(kMaxMessageBytes);
      if (type == invalid_input_error || type == runtime_failure) {
        set_first_error(
            {type == invalid_input_error ? Error::invalid_input : Error::failure, connection.name + ": " + payload});
      }
      const std::lock_guard lock(mutex_);
      if (type == exit_status) exit_status_ = read_value<int>(payload, 0);
      if (type == data) connection.receive_queue.push_back(std::move(payload));
      state_changed_.notify_all();
    }
  } catch (const std::exception& peer_error) {
    const Error error(Error::failure, fmt::format("{} {}; aborting the job", connection.name, peer_error.what()));
    connection.socket.shut_down();
    if (rank_config_.rank == 0) return report_peer_failure(error);
    const std::lock_guard lock(mutex_);
    if (!exit_status_) exit_with_error(error);
    // Exit only after rank 0 disconnects: a launcher that sees a rank fail kills rank 0 before it prints the error.
    if (*exit_status_ != 0) _exit(*exit_status_);
  }
}

void TcpCoordinator::set_first_error(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!first_error_) first_error_ = error;
  state_changed_.notify_all();
}

void TcpCoordinator::report_peer_failure(const Error& peer_error) {
  const std::lock_guard lock(mutex_);
  if (exit_status_ || first_error_) return;
  print_error(peer_error);
  first_error_ = peer_error;
  peer_failure_reported_ = true;
  state_changed_.notify_all();
}

void TcpCoordinator::run_watchdog() {
  // Time is counted in poll intervals instead of by the clock, so that it does not advance while the job is suspended.
  for (double shutdown_seconds = 0; shutdown_seconds < kShutdownTimeoutFactor * timeout_seconds_;
       sleep_seconds(kPollIntervalSeconds)) {
    const std::lock_guard lock(mutex_);
    if (exit_status_) return;
    if (first_error_) {
      shutdown_seconds += kPollIntervalSeconds;
    } else if (idle_seconds_ && (*idle_seconds_ += kPollIntervalSeconds) > kProgressTimeoutFactor * timeout_seconds_) {
      const std::string blocked_rank_name =
          awaited_rank_ > 0 ? connections_.at(awaited_rank_).name : "rank 0, or a GPU that it is waiting for,";
      first_error_.emplace(
          Error::failure,
          fmt::format("{} has made no progress for {} s; aborting the job (increase --rank-timeout to wait longer)",
                      blocked_rank_name, kProgressTimeoutFactor * timeout_seconds_));
      state_changed_.notify_all();
    }
  }
  broadcast_exit_status(first_error_->get_status());
  exit_with_error(*first_error_);
}

void TcpCoordinator::send(i64 rank, std::string_view bytes) {
  // A partially sent message corrupts the stream, so shut the socket down. The receive thread reports the failure.
  if (PeerConnection& connection = connections_.at(rank); !connection.send(data, bytes)) connection.socket.shut_down();
}

std::string TcpCoordinator::receive(i64 rank) {
  std::deque<std::string>& receive_queue = connections_.at(rank).receive_queue;
  std::unique_lock lock(mutex_);
  awaited_rank_ = rank;
  state_changed_.wait(lock, [&] { return first_error_ || !receive_queue.empty(); });
  if (first_error_) throw Error(*first_error_);
  awaited_rank_ = 0;
  if (idle_seconds_) idle_seconds_ = 0;
  std::string bytes = std::move(receive_queue.front());
  receive_queue.pop_front();
  return bytes;
}

void TcpCoordinator::enable_progress_timeout() {
  const std::lock_guard lock(mutex_);
  idle_seconds_ = 0;
}

void TcpCoordinator::broadcast_exit_status(int status) {
  {
    const std::lock_guard lock(mutex_);
    exit_status_ = status;
  }
  for (auto& [rank, connection] : connections_) connection.send(exit_status, to_byte_view(std::span(&status, 1)));
  if (peer_failure_reported_) _exit(Error::failure);
}

void TcpCoordinator::wait_for_exit_status(const std::optional<Error>& error) {
  if (error)
    connections_.at(0).send(error->get_status() == Error::invalid_input ? invalid_input_error : runtime_failure,
                            error->what());
  std::unique_lock lock(mutex_);
  // For a nonzero status, the receive thread exits the process.
  state_changed_.wait(lock, [&] { return exit_status_ == 0; });
  std::exit(0);
}

}  // namespace kiln
