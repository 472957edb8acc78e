#include "hub/http.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <memory>

#include "base/error.hpp"
#include "base/os/files.hpp"
#include "base/os/shared_library.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

SharedLibrary load_libcurl() {
  for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
    if (const auto library = SharedLibrary::try_load(name)) return *library;
  }
  throw_runtime_error(
      "downloading requires libcurl.so.4, which is not installed; install libcurl4, or specify a local directory");
}

struct Curl {
  SharedLibrary library = load_libcurl();
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a member's name
#define KILN_CURL(name) \
  decltype(&curl_##name) name = reinterpret_cast<decltype(name)>(library.get_symbol("curl_" #name))
  // NOLINTEND(bugprone-macro-parentheses)
  KILN_CURL(easy_init);
  KILN_CURL(easy_reset);
  KILN_CURL(easy_setopt);
  KILN_CURL(easy_perform);
  KILN_CURL(easy_getinfo);
  KILN_CURL(easy_strerror);
  KILN_CURL(easy_escape);
  KILN_CURL(free);
  KILN_CURL(slist_append);
  KILN_CURL(slist_free_all);
#undef KILN_CURL
  CURL* handle = easy_init();  // one handle for all requests, to reuse connections
};

const Curl& get_libcurl() {
  static const Curl curl;
  return curl;
}

struct Transfer {
  const HttpRequest& request;
  HttpResponse response;
  std::exception_ptr exception;  // stored because it must not propagate through libcurl's C frames
};

size_t handle_header(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  transfer->response.add_header({data, size});
  return size;
}

size_t handle_body(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  long status = 0;
  get_libcurl().easy_getinfo(get_libcurl().handle, CURLINFO_RESPONSE_CODE, &status);
  try {
    if (status / 100 == 2) transfer->request.body_callback(status, {data, size});
    return size;
  } catch (...) {
    transfer->exception = std::current_exception();
    return 0;
  }
}

}  // namespace

void HttpResponse::add_header(std::string_view line) {
  const size_t colon = line.find(':');
  const std::string_view value = trim_whitespace(line.substr(colon + 1));
  if (colon == std::string::npos || value.empty()) return;
  std::string name(line.substr(0, colon));
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  headers[name] = value;
}

std::string HttpResponse::get_header(const std::string& name) const {
  const auto it = headers.find(name);
  return it == headers.end() ? "" : it->second;
}

HttpResponse send_request(const HttpRequest& request) {
  const Curl& curl = get_libcurl();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl.slist_free_all);
  for (const std::string& header : request.headers) headers.reset(curl.slist_append(headers.release(), header.c_str()));

  Transfer transfer{request};
  const auto set_option = [&](CURLoption option, auto value) { curl.easy_setopt(curl.handle, option, value); };
  curl.easy_reset(curl.handle);
  set_option(CURLOPT_URL, request.url.c_str());
  set_option(CURLOPT_HTTPHEADER, headers.get());
  set_option(CURLOPT_USERAGENT, "kiln/" KILN_VERSION);
  set_option(CURLOPT_NOBODY, request.body_callback ? 0L : 1L);
  set_option(CURLOPT_CONNECTTIMEOUT, request.timeout_seconds);
  set_option(CURLOPT_LOW_SPEED_TIME, request.timeout_seconds);
  set_option(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set_option(CURLOPT_BUFFERSIZE, 1L << 19);
  set_option(CURLOPT_HEADERFUNCTION, handle_header);
  set_option(CURLOPT_HEADERDATA, &transfer);
  set_option(CURLOPT_WRITEFUNCTION, handle_body);
  set_option(CURLOPT_WRITEDATA, &transfer);
  // The curl CLI and Python read these variables; libcurl does not.
  for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (const auto bundle = get_env(variable)) set_option(CURLOPT_CAINFO, bundle->c_str());
  }

  const CURLcode code = curl.easy_perform(curl.handle);
  if (transfer.exception) std::rethrow_exception(transfer.exception);
  HttpResponse& response = transfer.response;
  const char* redirect = nullptr;
  curl.easy_getinfo(curl.handle, CURLINFO_RESPONSE_CODE, &response.status);
  curl.easy_getinfo(curl.handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) response.redirect_url = redirect;
  if (code != CURLE_OK) response.error_message = curl.easy_strerror(code);
  response.is_permanent_error = code == CURLE_COULDNT_RESOLVE_HOST || code == CURLE_URL_MALFORMAT ||
                                code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  return response;
}

std::string encode_url_segment(std::string_view text) {
  const Curl& curl = get_libcurl();
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl.easy_escape(curl.handle, std::string(text).c_str(), static_cast<int>(text.size())), curl.free);
  return escaped.get();
}

}  // namespace kiln
