#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "base/error.hpp"
#include "distributed/rank_config.hpp"
#include "distributed/socket.hpp"

namespace kiln {

/// TCP control plane: rank 0 is connected to every other rank. Background threads send and receive heartbeats, so a
/// failed rank is detected even while the main thread is in an uninterruptible wait for a GPU. If the main thread does
/// not exit after a failure, these threads terminate the process. So the object must live until the process exits.
class TcpCoordinator {
 public:
  TcpCoordinator(RankConfig rank_config, double timeout_seconds)
      : rank_config_(std::move(rank_config)), timeout_seconds_(timeout_seconds) {}

  /// Connects the ranks; rank 0 blocks until all have connected. Rank 0 opens a socket if `listener` is empty.
  void rendezvous(std::optional<Socket> listener);

  void send(i64 rank, std::string_view bytes);

  /// Blocks until a message from `rank` arrives. Throws the job's first error as soon as one occurs.
  std::string receive(i64 rank);

  void enable_progress_timeout();

  /// Called on rank 0 when its job ends: sends the exit `status` to the other ranks. If a peer failure has already been
  /// reported, it also exits this process.
  void broadcast_exit_status(int status);

  /// Called on nonzero ranks: sends `error`, if any, to rank 0, then exits with the status that rank 0 broadcasts.
  [[noreturn]] void wait_for_exit_status(const std::optional<Error>& error);

 private:
  struct PeerConnection {
    std::string name;
    Socket socket;
    std::mutex send_mutex;
    std::deque<std::string> receive_queue;

    PeerConnection(std::string name, Socket socket) : name(std::move(name)), socket(std::move(socket)) {}
    bool send(char type, std::string_view bytes);
  };

  void accept_peers(const Socket& listener);
  void connect_to_root();
  void add_connection(i64 rank, const std::string& name, const Socket& socket);
  void run_receive_loop(PeerConnection& connection);
  void set_first_error(const Error& error);

  /// Prints `peer_error` immediately: the main thread may be blocked on a GPU, and a launcher may soon kill the job.
  void report_peer_failure(const Error& peer_error);

  void run_watchdog();

  RankConfig rank_config_;
  double timeout_seconds_;
  std::map<i64, PeerConnection> connections_;
  std::mutex mutex_;  // guards the receive queues and all members below
  std::condition_variable state_changed_;
  std::optional<Error> first_error_;
  bool peer_failure_reported_ = false;
  std::optional<int> exit_status_;      // set once rank 0 has broadcast it
  std::optional<double> idle_seconds_;  // since the main thread last received a message; set by enable_progress_timeout
  i64 awaited_rank_ = 0;                // the rank that receive() is waiting for
};

}  // namespace kiln
