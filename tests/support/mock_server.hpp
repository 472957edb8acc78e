#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace kiln::test {

/// HTTP server on an ephemeral loopback port. It serves one request per connection and sends the bytes that `handler`
/// returns verbatim, so tests can produce malformed responses.
class MockServer {
 public:
  struct Request {
    std::string method, path;
    std::string text;  // the request line and the headers

    /// Returns the value of header `name`, or an empty string if it is absent.
    [[nodiscard]] std::string get_header(const std::string& name) const;
  };

  explicit MockServer(std::function<std::string(const Request&)> handler);
  MockServer(const MockServer&) = delete;
  MockServer& operator=(const MockServer&) = delete;
  ~MockServer();

  [[nodiscard]] const std::string& get_url() const { return url_; }

  /// Returns and clears the requests received since the previous call.
  std::vector<Request> take_requests();

  /// Synchronizes the calling thread with the server thread, for state that `handler` accesses. Call it before and
  /// after another process sends requests.
  void synchronize() const { const std::lock_guard lock(mutex_); }

 private:
  void handle_connection(int connection_fd);

  std::function<std::string(const Request&)> handler_;
  int listen_fd_;
  std::string url_;
  mutable std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace kiln::test
