#include "distributed/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmath>

#include "abi/common.h"
#include "base/error.hpp"
#include "base/os/files.hpp"

namespace kiln {
namespace {

constexpr double kConnectTimeoutSeconds = 2;

struct MessageHeader {
  u64 type, payload_bytes;
};

int create_tcp_socket() { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); }

bool send_all(int descriptor, std::string_view bytes, int flags) {
  while (!bytes.empty()) {
    const ssize_t sent_bytes = ::send(descriptor, bytes.data(), bytes.size(), flags | MSG_NOSIGNAL);
    if (sent_bytes < 0 && errno != EINTR) return false;
    if (sent_bytes > 0) bytes.remove_prefix(sent_bytes);
  }
  return true;
}

}  // namespace

Socket::Socket(int descriptor) {
  if (descriptor < 0) throw_runtime_error("cannot open a socket: {}", get_errno_message());
  descriptor_.reset(new int(descriptor), [](const int* owned_descriptor) {
    close(*owned_descriptor);
    delete owned_descriptor;
  });
  const int enabled = 1;
  setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled);
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof enabled);
}

Socket Socket::listen(bool loopback, int port) {
  Socket socket(create_tcp_socket());
  const sockaddr_in address{AF_INET, htons(port), {htonl(loopback ? INADDR_LOOPBACK : INADDR_ANY)}};
  if (bind(*socket.descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(*socket.descriptor_, SOMAXCONN) != 0) {
    throw_runtime_error("rank 0 cannot listen on port {}: {}; specify another port with --meet HOST:PORT", port,
                        get_errno_message());
  }
  return socket;
}

std::optional<Socket> Socket::connect(const std::string& host, int port) {
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* address_list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &address_list); error != 0) {
    if (error == EAI_AGAIN) return std::nullopt;
    throw_invalid_input("cannot resolve the host of rank 0, {}: {}; specify it with --meet HOST", host,
                        gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(address_list, freeaddrinfo);
  for (const addrinfo* address = address_list; address != nullptr; address = address->ai_next) {
    const Socket socket(create_tcp_socket());
    socket.set_timeout(kConnectTimeoutSeconds);
    if (::connect(*socket.descriptor_, address->ai_addr, address->ai_addrlen) == 0) return socket;
  }
  return std::nullopt;
}

std::optional<Socket> Socket::accept() const {
  pollfd poll_request{*descriptor_, POLLIN, 0};
  if (poll(&poll_request, 1, 1000) <= 0) return std::nullopt;
  return Socket(accept4(*descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
}

int Socket::get_port() const {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  getsockname(*descriptor_, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin_port);
}

void Socket::set_timeout(double seconds) const {
  const timeval timeout{static_cast<time_t>(seconds), static_cast<suseconds_t>(1e6 * std::fmod(seconds, 1))};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(*descriptor_, SOL_SOCKET, option, &timeout, sizeof timeout);
}

bool Socket::send(char type, std::string_view bytes) const {
  const MessageHeader header{static_cast<u64>(type), bytes.size()};
  return send_all(*descriptor_, to_byte_view(std::span(&header, 1)), bytes.empty() ? 0 : MSG_MORE) &&
         send_all(*descriptor_, bytes, 0);
}

Socket::Message Socket::receive(size_t max_bytes) const {
  MessageHeader header{};
  receive_exactly(reinterpret_cast<char*>(&header), sizeof header);
  if (header.payload_bytes > max_bytes) {
    throw_runtime_error("sent a message of {} bytes, which exceeds the protocol's limit of {} bytes",
                        header.payload_bytes, max_bytes);
  }
  // Grow the payload in chunks as data arrives, so that an invalid header cannot cause a huge allocation.
  constexpr size_t kChunkBytes = size_t{1} << 24;
  Message message{static_cast<char>(header.type), {}};
  for (size_t received_bytes = 0; received_bytes < header.payload_bytes; received_bytes = message.payload.size()) {
    message.payload.resize(std::min<size_t>(header.payload_bytes, received_bytes + kChunkBytes));
    receive_exactly(&message.payload[received_bytes], message.payload.size() - received_bytes);
  }
  return message;
}

void Socket::receive_exactly(char* destination, size_t byte_count) const {
  for (size_t received_bytes = 0; received_bytes < byte_count;) {
    // Suspending this process (Ctrl-Z) interrupts recv, so suspended time does not count toward the peer's timeout.
    const ssize_t result = recv(*descriptor_, destination + received_bytes, byte_count - received_bytes, 0);
    if (result < 0 && errno == EINTR) continue;
    if (result < 0 && errno == EAGAIN) throw_runtime_error("sent no heartbeat within --rank-timeout");
    if (result <= 0) throw_runtime_error("has disconnected");
    received_bytes += result;
  }
}

void Socket::shut_down() const { shutdown(*descriptor_, SHUT_RDWR); }

}  // namespace kiln
