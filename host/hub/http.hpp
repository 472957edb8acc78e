// A minimal HTTP client. libcurl is loaded at first use, so kiln starts without it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace kiln {

struct HttpResponse {
  long status = 0;
  std::map<std::string, std::string> headers;  // keyed by lowercase name
  std::string redirect_url;                    // absolute target URL of a 3xx response
  std::string error_message;                   // transport error; empty if the transfer completed
  bool is_permanent_error = false;             // an immediate retry would also fail

  /// Parses a "Name: value" line; ignores any other line.
  void add_header(std::string_view line);

  /// Returns the value of header `name`, or an empty string if it is absent.
  [[nodiscard]] std::string get_header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;  // each "Name: value"
  long timeout_seconds = 10;         // for connecting, and for a stalled transfer

  /// Called with each chunk of a 2xx response body. If unset, a HEAD request is sent.
  std::function<void(long status, std::string_view chunk)> body_callback;
};

/// Sends one request without following redirects, so that the caller controls which headers each host receives.
HttpResponse send_request(const HttpRequest& request);

/// Percent-encodes `text` as one URL path segment.
std::string encode_url_segment(std::string_view text);

}  // namespace kiln
