#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace kiln {

/// A TCP socket that carries length-prefixed messages, each with a one-character type tag.
class Socket {
 public:
  struct Message {
    char type = 0;
    std::string payload;
  };

  /// Listens on the loopback interface if `loopback`, otherwise on all interfaces. A `port` of 0 selects any free port.
  static Socket listen(bool loopback, int port);

  /// Returns nullopt if the connection fails, for example because the peer is not listening yet.
  static std::optional<Socket> connect(const std::string& host, int port);

  /// Returns nullopt if no connection arrives within 1 second.
  [[nodiscard]] std::optional<Socket> accept() const;

  [[nodiscard]] int get_port() const;

  /// Sets the maximum time that a send or receive may block without transferring data.
  void set_timeout(double seconds) const;

  /// Returns false if the peer has disconnected or the send timed out.
  bool send(char type, std::string_view bytes) const;

  /// Throws on disconnection, timeout or a payload over `max_bytes`. The caller adds the peer's name to the error.
  [[nodiscard]] Message receive(size_t max_bytes) const;

  /// Aborts pending and future sends and receives on all threads.
  void shut_down() const;

 private:
  explicit Socket(int descriptor);

  void receive_exactly(char* destination, size_t byte_count) const;

  std::shared_ptr<const int> descriptor_;
};

}  // namespace kiln
