// Seeds: tests/fixtures/formats/hub_headers.txt
// Opens no connection: the input is parsed as HTTP response headers and as a model name.
#include "hub/hub.hpp"

#include "base/text.hpp"
#include "fuzz/fuzz.hpp"
#include "hub/download.hpp"

using namespace kiln;

namespace {

/// The commit hash and the checksum must be validated, because they become file names in the cache.
void fuzz_headers(std::string_view text) {
  HttpResponse response{.status = 200};
  for (const std::string& line : split_string(text, '\n')) response.add_header(line);
  try {
    const RemoteFileMetadata remote = parse_metadata("the hub", response);
    test::require(remote.size >= 0 && is_commit_hash(remote.commit_hash) && !remote.checksum.empty() &&
                  remote.checksum.find_first_not_of("0123456789abcdef") == std::string::npos);
  } catch (const Error& error) {
    // a malformed response is a runtime error, not invalid user input
    test::require(error.get_status() == Error::failure);
  }
}

void fuzz_model_name(std::string_view text) {
  const std::string name(text);
  if (!is_hub_model_id(name)) return;
  for (const fs::path& component : HubRepository(name, DownloadPolicy::never).get_snapshot_directory())
    test::require(component != "..");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  test::run_parser(data, size, fuzz_headers);
  return test::run_parser(data, size, fuzz_model_name);
}
