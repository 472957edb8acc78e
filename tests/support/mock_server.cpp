#include "support/mock_server.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln::test {

std::string MockServer::Request::get_header(const std::string& name) const {
  const size_t header_offset = text.find("\r\n" + name + ": ");
  if (header_offset == std::string::npos) return {};
  const size_t value_offset = header_offset + name.size() + 4;
  return text.substr(value_offset, text.find('\r', value_offset) - value_offset);
}

MockServer::MockServer(std::function<std::string(const Request&)> handler)
    : handler_(std::move(handler)), listen_fd_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic_address = reinterpret_cast<sockaddr*>(&address);
  socklen_t address_bytes = sizeof address;
  if (bind(listen_fd_, generic_address, address_bytes) != 0 || listen(listen_fd_, 16) != 0)
    throw_runtime_error("cannot listen on the loopback address");
  getsockname(listen_fd_, generic_address, &address_bytes);
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    for (int connection_fd = 0; (connection_fd = accept4(listen_fd_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;
         close(connection_fd)) {
      handle_connection(connection_fd);
    }
  });
}

MockServer::~MockServer() {
  shutdown(listen_fd_, SHUT_RDWR);
  thread_.join();
  close(listen_fd_);
}

std::vector<MockServer::Request> MockServer::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::handle_connection(int connection_fd) {
  std::string text;
  for (char byte = 0; !text.ends_with("\r\n\r\n"); text += byte) {
    if (read(connection_fd, &byte, 1) != 1) return;
  }
  const std::vector<std::string> fields = split_string(text, ' ');
  const std::lock_guard lock(mutex_);
  const std::string response = handler_(requests_.emplace_back(Request{fields.at(0), fields.at(1), text}));
  send(connection_fd, response.data(), response.size(), MSG_NOSIGNAL);
}

}  // namespace kiln::test
