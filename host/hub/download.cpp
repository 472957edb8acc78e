#include "hub/download.hpp"

// The low-level SHA API links only two hash functions into kiln; its replacement would link all of OpenSSL.
#define OPENSSL_API_COMPAT 10101
#include <fmt/ranges.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <thread>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxAttempts = 5;
constexpr double kInitialBackoffSeconds = 0.25;
constexpr double kMaxBackoffSeconds = 60;
constexpr double kProgressIntervalSeconds = 2;

bool is_hex(std::string_view text, size_t digit_count) {
  return text.size() == digit_count && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_env_true(const char* variable) {
  const std::string value = get_env(variable).value_or("");
  constexpr std::array kTrueValues = {"1", "on", "yes", "true"};
  return std::any_of(kTrueValues.begin(), kTrueValues.end(),
                     [&](const char* true_value) { return strcasecmp(value.c_str(), true_value) == 0; });
}

std::string get_endpoint() {
  std::string url = get_env("HF_ENDPOINT").value_or("https://huggingface.co");
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    throw_invalid_input("HF_ENDPOINT is {}; expected a URL that starts with https:// or http://", url);
  }
  return url.erase(url.find_last_not_of('/') + 1);
}

/// Returns the scheme, host and port of `url`.
std::string get_origin(const std::string& url) { return url.substr(0, url.find('/', url.find("//") + 2)); }

/// Returns the user's access token, or an empty string if there is none.
std::string get_auth_token() {
  if (is_env_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return {};
  std::string text = get_env("HF_TOKEN").value_or(get_env("HUGGING_FACE_HUB_TOKEN").value_or(""));
  const fs::path file = get_env("HF_TOKEN_PATH").value_or(get_hf_home() / "token");
  if (std::error_code ignored; text.empty() && fs::exists(file, ignored)) text = read_file(file, 1 << 16);
  text = std::string(trim_whitespace(text));
  if (!std::all_of(text.begin(), text.end(), [](char c) { return c > ' ' && c <= '~'; })) {
    throw_invalid_input("the token in HF_TOKEN or {} contains whitespace or other invalid characters", file.string());
  }
  return text;
}

long get_timeout_seconds(const char* variable) {
  return std::clamp(std::strtol(get_env(variable).value_or("10").c_str(), nullptr, 10), 1L, 86'400L);
}

/// Sends `request` and follows redirects. The access token is sent only to the endpoint's origin, never to the hosts
/// that serve large files.
HttpResponse send_with_redirects(const HttpRequest& request) {
  HttpRequest current_request = request;
  std::map<std::string, std::string> redirect_headers;
  for (int redirect_count = 0; redirect_count <= kMaxRedirects; ++redirect_count) {
    current_request.headers = request.headers;
    if (const std::string auth_token = get_auth_token();
        !auth_token.empty() && get_origin(current_request.url) == get_origin(get_endpoint())) {
      current_request.headers.push_back("Authorization: Bearer " + auth_token);
    }
    HttpResponse response = send_request(current_request);
    response.headers.merge(redirect_headers);
    const bool has_metadata = !request.body_callback && response.headers.contains("x-linked-size");
    if (response.redirect_url.empty() || has_metadata) return response;
    if (!response.redirect_url.starts_with("https://") &&
        !response.redirect_url.starts_with(current_request.url.substr(0, 7))) {
      throw_runtime_error("{} redirects to a non-HTTPS URL", request.url);
    }
    current_request.url = response.redirect_url;
    redirect_headers = std::move(response.headers);
    std::erase_if(redirect_headers, [](const auto& header) { return !header.first.starts_with("x-"); });
  }
  throw_runtime_error("{} redirects more than {} times", request.url, kMaxRedirects);
}

/// Retries transient HTTP failures with exponential backoff.
class RetryPolicy {
 public:
  explicit RetryPolicy(std::string url) : url_(std::move(url)) {}

  /// Sleeps and returns true if `response` is a transient failure; returns false if it is final. Throws on a permanent
  /// transport error or after kMaxAttempts failures.
  bool wait_for_retry(const HttpResponse& response) {
    const long status = response.status;
    if (response.error_message.empty() && status < 500 && status != 408 && status != 429) return false;
    const std::string cause =
        response.error_message.empty() ? fmt::format("status {}", status) : response.error_message;
    if (response.is_permanent_error || ++failure_count_ == kMaxAttempts)
      throw_runtime_error("cannot fetch {}: {}", url_, cause);
    const double retry_after_seconds = std::strtod(response.get_header("retry-after").c_str(), nullptr);
    const double backoff_seconds = std::min(
        kMaxBackoffSeconds, std::max(kInitialBackoffSeconds * (1 << (failure_count_ - 1)), retry_after_seconds));
    log_info("{}: {}; retrying in {} s", url_, cause, backoff_seconds);
    std::this_thread::sleep_for(std::chrono::duration<double>(backoff_seconds));
    return true;
  }

  void reset_failure_count() { failure_count_ = 0; }

 private:
  std::string url_;
  int failure_count_ = 0;
};

[[noreturn]] void throw_http_error(const std::string& url, long status) {
  if (status != 401 && status != 403) throw_runtime_error("cannot fetch {}: status {}", url, status);
  throw_invalid_input("the Hub denied access to {} (status {}); check the name, and for a private or gated model {}",
                      url, status,
                      get_auth_token().empty() ? "set HF_TOKEN" : "verify that your token has read access");
}

/// Verifies `checksum`: SHA-256 for large (LFS) files, otherwise git's blob SHA-1, which also hashes a "blob N" header.
bool has_checksum(const fs::path& path, const std::string& checksum) {
  const MappedFile file(path);
  const std::string_view bytes = file.get_bytes();
  std::vector<unsigned char> computed_digest(checksum.size() / 2);
  if (computed_digest.size() == SHA256_DIGEST_LENGTH) {
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, bytes.data(), bytes.size());
    SHA256_Final(computed_digest.data(), &context);
  } else {
    const std::string header = fmt::format("blob {}", bytes.size());
    SHA_CTX context;
    SHA1_Init(&context);
    SHA1_Update(&context, header.c_str(), header.size() + 1);
    SHA1_Update(&context, bytes.data(), bytes.size());
    SHA1_Final(computed_digest.data(), &context);
  }
  return fmt::format("{:02x}", fmt::join(computed_digest, "")) == checksum;
}

/// Appends to `incomplete_path` with HTTP range requests until it has `size` bytes.
void download_remaining_bytes(const std::string& url, i64 size, const fs::path& incomplete_path,
                              const std::string& label) {
  std::ofstream file(incomplete_path, std::ios::binary | std::ios::app);
  const auto flush_file = [&] {
    if (!file.flush()) throw_runtime_error("cannot write {}: {}", incomplete_path.string(), get_errno_message());
  };
  flush_file();
  auto downloaded_bytes = static_cast<i64>(fs::file_size(incomplete_path));
  const bool show_progress = !is_env_true("HF_HUB_DISABLE_PROGRESS_BARS");
  log_info("downloading {}: {}{}", label, format_bytes(size),
           downloaded_bytes > 0 ? ", resuming from " + format_bytes(downloaded_bytes) : "");
  Stopwatch progress_timer;
  for (RetryPolicy retry_policy(url); downloaded_bytes < size;) {
    const i64 range_start = downloaded_bytes;
    i64 received_bytes = 0;
    const auto write_chunk = [&](long status, std::string_view chunk) {
      // A server that ignores the Range header restarts at byte 0.
      const i64 position = (status == 206 ? range_start : 0) + received_bytes;
      received_bytes += std::ssize(chunk);
      chunk.remove_prefix(std::min(downloaded_bytes - position, std::ssize(chunk)));
      if (downloaded_bytes + std::ssize(chunk) > size)
        throw_runtime_error("{} exceeds its declared size of {} bytes", url, size);
      file.write(chunk.data(), std::ssize(chunk));
      flush_file();
      downloaded_bytes += std::ssize(chunk);
      if (show_progress && progress_timer.get_elapsed_seconds() > kProgressIntervalSeconds) {
        progress_timer.restart();
        log_info("downloading {}: {}%", label, downloaded_bytes * 100 / size);
      }
    };
    HttpRequest request{url, {}, get_timeout_seconds("HF_HUB_DOWNLOAD_TIMEOUT"), write_chunk};
    if (downloaded_bytes > 0) request.headers.push_back(fmt::format("Range: bytes={}-", downloaded_bytes));
    HttpResponse response = send_with_redirects(request);
    if (downloaded_bytes > range_start) retry_policy.reset_failure_count();
    if (response.status / 100 == 2 && response.error_message.empty())
      response.error_message = "incomplete response body";
    if (downloaded_bytes < size && !retry_policy.wait_for_retry(response)) throw_http_error(url, response.status);
  }
}

}  // namespace

fs::path get_hf_home() {
  return get_env("HF_HOME").value_or(get_xdg_directory("XDG_CACHE_HOME", ".cache").value_or(".cache") / "huggingface");
}

bool is_offline_mode() { return is_env_true("HF_HUB_OFFLINE") || is_env_true("TRANSFORMERS_OFFLINE"); }

bool is_commit_hash(std::string_view text) { return is_hex(text, 2 * SHA_DIGEST_LENGTH); }

std::string make_hub_url(const std::string& repo_id, const std::string& revision, const std::string& filename) {
  return fmt::format("{}/{}/resolve/{}/{}", get_endpoint(), repo_id, encode_url_segment(revision),
                     encode_url_segment(filename));
}

RemoteFileMetadata parse_metadata(const std::string& url, const HttpResponse& response) {
  RemoteFileMetadata metadata{.exists = response.status != 404, .commit_hash = response.get_header("x-repo-commit")};
  if (!is_commit_hash(metadata.commit_hash)) metadata.commit_hash.clear();
  if (!metadata.exists) return metadata;
  if (response.status >= 400) throw_http_error(url, response.status);
  const auto get_linked_header = [&](const char* linked_name, const char* fallback_name) {
    return response.get_header(response.headers.contains(linked_name) ? linked_name : fallback_name);
  };
  metadata.checksum = get_linked_header("x-linked-etag", "etag");
  if (metadata.checksum.starts_with("W/")) metadata.checksum.erase(0, 2);
  std::erase(metadata.checksum, '"');
  const std::string size = get_linked_header("x-linked-size", "content-length");
  metadata.size = size.empty() ? -1 : std::strtoll(size.c_str(), nullptr, 10);
  if (metadata.commit_hash.empty() || metadata.size < 0 ||
      !(is_commit_hash(metadata.checksum) || is_hex(metadata.checksum, 2 * SHA256_DIGEST_LENGTH))) {
    throw_runtime_error(
        "the response from {} is missing the commit hash, size or checksum; check HF_ENDPOINT and the proxy settings",
        url);
  }
  return metadata;
}

RemoteFileMetadata fetch_metadata(const std::string& url) {
  HttpResponse response;
  RetryPolicy retry_policy(url);
  do response = send_with_redirects({url, {}, get_timeout_seconds("HF_HUB_ETAG_TIMEOUT")});
  while (retry_policy.wait_for_retry(response));
  return parse_metadata(url, response);
}

void download_blob(const std::string& url, const RemoteFileMetadata& metadata, const fs::path& path,
                   const std::string& label) {
  const fs::path incomplete_path = path.string() + ".incomplete";
  // An existing incomplete file may be corrupt, so a resumed download is retried once from byte 0.
  for (int remaining_attempts = fs::exists(incomplete_path) ? 2 : 1; remaining_attempts > 0; --remaining_attempts) {
    const auto available_bytes =
        fs::space(path.parent_path()).available + (fs::exists(incomplete_path) ? fs::file_size(incomplete_path) : 0);
    if (available_bytes < static_cast<u64>(metadata.size)) {
      throw_runtime_error("{} requires {}, but {} has only {} free; free disk space, or set HF_HOME", label,
                          format_bytes(metadata.size), path.parent_path().string(), format_bytes(available_bytes));
    }
    download_remaining_bytes(url, metadata.size, incomplete_path, label);
    if (has_checksum(incomplete_path, metadata.checksum)) return fs::rename(incomplete_path, path);
    fs::remove(incomplete_path);
  }
  throw_runtime_error("checksum mismatch for {}: expected {}; the corrupt download was deleted, try again", url,
                      metadata.checksum);
}

}  // namespace kiln
