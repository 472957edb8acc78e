// Tests the downloader against a mock Hugging Face hub and a mock CDN on the loopback address.
#include "hub/hub.hpp"

#include <algorithm>

#include "support/mock_server.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

using Request = MockServer::Request;
constexpr const char* kWeightsFileName = "model.safetensors";
constexpr const char* kModelCachePath = "home/hub/models--someone--small/";

std::string make_http_response(int status, const std::string& headers = {}, std::string_view body = {}) {
  return fmt::format("HTTP/1.1 {} -\r\nConnection: close\r\n{}Content-Length: {}\r\n\r\n{}", status, headers,
                     body.size(), body);
}

/// Serves the repository someone/small like the real hub: small files directly, and weights by a redirect to the CDN.
struct MockHubFixture : TemporaryDirectory {
  struct File {
    std::string bytes, checksum;
  };

  explicit MockHubFixture(const char* fixture_name = "fp32") {
    for (const fs::path& file : list_files_recursively(get_fixtures_directory() / "formats" / fixture_name))
      add_file(file.filename(), read_file(file));
  }

  void add_file(const std::string& name, const std::string& bytes) {
    const bool is_lfs_file = name.ends_with(".safetensors");
    write_contents("hashed", is_lfs_file ? bytes : fmt::format("blob {}{}{}", bytes.size(), '\0', bytes));
    const std::string checksum_output = run_shell(is_lfs_file ? "sha256sum hashed" : "sha1sum hashed").out;
    files[name] = {bytes, checksum_output.substr(0, checksum_output.find(' '))};
  }

  std::string handle_hub_request(const Request& request) {
    const fs::path path = request.path;
    if (!request.path.starts_with("/someone/")) return make_http_response(401);
    if (request.path.starts_with("/someone/renamed/")) {
      return make_http_response(307, "Location: /someone/small/" + request.path.substr(17) + "\r\n");
    }
    const std::string headers = "X-Repo-Commit: " + commit + "\r\n";
    if (!files.contains(path.filename())) return make_http_response(404, headers);
    const File& file = files.at(path.filename());
    if (path.extension() != ".safetensors")
      return make_http_response(200, headers + "ETag: \"" + file.checksum + "\"\r\n", file.bytes);
    return make_http_response(
        302, fmt::format("{}X-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}\r\nLocation: {}/{}\r\n", headers, file.checksum,
                         file.bytes.size(), cdn_server.get_url(), path.filename().string()));
  }

  std::string handle_cdn_request(const Request& request) {
    const std::string& bytes = files.at(request.path.substr(1)).bytes;
    const std::string range = supports_ranges ? request.get_header("Range") : "";
    std::string response = range.empty() ? make_http_response(200, {}, bytes)
                                         : make_http_response(206, {}, bytes.substr(std::stoul(range.substr(6))));
    if (response_mutators.empty()) return response;
    response = response_mutators.front()(response);
    response_mutators.erase(response_mutators.begin());
    return response;
  }

  /// Runs `command` against the mock hub, with the user's Hugging Face environment variables unset.
  [[nodiscard]] CommandResult run_with_hub(const std::string& command) const {
    for (const MockServer* server : {&hub_server, &cdn_server}) server->synchronize();
    CommandResult result = run_shell(fmt::format(
        "unset HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH HF_HUB_OFFLINE "
        "TRANSFORMERS_OFFLINE HF_HUB_DISABLE_IMPLICIT_TOKEN; export no_proxy='*' HF_HOME=home HF_ENDPOINT={}/; {}",
        hub_server.get_url(), command));
    for (const MockServer* server : {&hub_server, &cdn_server}) server->synchronize();
    return result;
  }

  [[nodiscard]] CommandResult run_download(const std::string& env_assignments = {},
                                           const std::string& name = "someone/small") const {
    fs::remove(get_path() / "got.bin");
    return run_with_hub(fmt::format("{} kiln convert {} got.bin", env_assignments, name));
  }

  void check_download_succeeds(const std::string& env_assignments = {},
                               const std::string& name = "someone/small") const {
    const CommandResult result = run_download(env_assignments, name);
    REQUIRE_MESSAGE(result.exit_code == 0, result.err);
    CHECK((read_contents("got.bin") == read_file(get_fixtures_directory() / "formats/llmc/model_v3.bin")));
  }

  std::vector<std::string> take_requested_ranges() {
    std::vector<std::string> ranges;
    for (const Request& request : cdn_server.take_requests()) ranges.push_back(request.get_header("Range"));
    return ranges;
  }

  [[nodiscard]] std::string get_weights_blob_path() const {
    return kModelCachePath + ("blobs/" + files.at(kWeightsFileName).checksum);
  }

  [[nodiscard]] std::string get_checksum_error(const std::string& name) const {
    return fmt::format("checksum mismatch for {}/someone/small/resolve/{}/{}", hub_server.get_url(), commit, name);
  }

  std::map<std::string, File> files;
  std::string commit = std::string(40, 'a');
  bool supports_ranges = true;
  std::vector<std::function<std::string(std::string)>> response_mutators;  // each alters one CDN response, in order
  MockServer cdn_server{[this](const Request& request) { return handle_cdn_request(request); }};
  MockServer hub_server{[this](const Request& request) { return handle_hub_request(request); }};
};

std::string truncate_response(const std::string& response) {
  return response.substr(0, response.find("\r\n\r\n") + 4 + 1000);
}
std::string make_unavailable_response(const std::string& /*response*/) { return make_http_response(503, {}, "busy"); }

}  // namespace

TEST_CASE("a downloaded model is stored in the Hugging Face cache and reused without requests") {
  MockHubFixture fixture;
  fixture.check_download_succeeds();
  CHECK(fixture.read_contents(kModelCachePath + std::string("refs/main")) == fixture.commit);
  CHECK(fs::read_symlink(fixture.get_path() / kModelCachePath / "snapshots" / fixture.commit / kWeightsFileName) ==
        "../../blobs/" + fixture.files.at(kWeightsFileName).checksum);
  CHECK(fixture.run_with_hub("kiln convert someone/small first").exit_code == 0);  // caches the absence of a tokenizer
  fixture.hub_server.take_requests();
  fixture.check_download_succeeds();
  fixture.check_download_succeeds("HF_HUB_OFFLINE=1", "someone/small@main");
  CHECK(fixture.run_with_hub("kiln convert someone/small second").exit_code == 0);
  CHECK(fixture.hub_server.take_requests().empty());
}

TEST_CASE("an explicit revision resolves to its latest commit and downloads only changed files") {
  MockHubFixture fixture;
  fixture.check_download_succeeds();
  fixture.commit = std::string(40, 'b');
  fixture.add_file("config.json", fixture.files.at("config.json").bytes + '\n');
  fixture.check_download_succeeds({}, "someone/small@main");
  CHECK(fixture.read_contents(kModelCachePath + std::string("refs/main")) == fixture.commit);
  CHECK(fixture.cdn_server.take_requests().size() == 1);
  fixture.hub_server.take_requests();
  fixture.check_download_succeeds({}, "someone/small@refs/pr/1");
  CHECK(fixture.hub_server.take_requests().at(0).path == "/someone/small/resolve/refs%2Fpr%2F1/config.json");
}

TEST_CASE("eight concurrent processes download each shard of a model once") {
  MockHubFixture fixture("sharded_fp16");
  const auto result = fixture.run_with_hub("seq 8 | xargs -P 8 -I N kiln convert someone/small N.bin");
  CHECK_MESSAGE(result.exit_code == 0, result.err);
  fixture.check_download_succeeds();
  CHECK(fixture.cdn_server.take_requests().size() == 2);
}

TEST_CASE("an interrupted download is retried until it completes") {
  MockHubFixture fixture;
  fixture.response_mutators = {truncate_response, make_unavailable_response, truncate_response};
  SUBCASE("the server supports Range requests") {
    fixture.check_download_succeeds();
    CHECK(fixture.take_requested_ranges() == std::vector<std::string>{"", "bytes=1000-", "bytes=1000-", "bytes=2000-"});
  }
  SUBCASE("the server ignores Range requests") {
    fixture.supports_ranges = false;
    fixture.response_mutators.resize(1);
    fixture.check_download_succeeds();
  }
}

TEST_CASE("repeated 503 responses exhaust the retries and the next command resumes the download") {
  MockHubFixture fixture;
  fixture.response_mutators = {truncate_response, make_unavailable_response, make_unavailable_response,
                               make_unavailable_response, make_unavailable_response};
  const auto result = fixture.run_download();
  CHECK(result.exit_code == 1);
  CHECK_CONTAINS(result.err, "model.safetensors: status 503\n");
  CHECK(fixture.take_requested_ranges().size() == 5);
  fixture.check_download_succeeds();
  CHECK(fixture.take_requested_ranges() == std::vector<std::string>{"bytes=1000-"});
}

TEST_CASE("a corrupted download is never stored in the cache") {
  MockHubFixture fixture;
  SUBCASE("corrupted in transit") {
    fixture.response_mutators = {[](std::string response) { return response.replace(5000, 4, "kiln"); }};
    CHECK_CONTAINS(fixture.run_download().err, fixture.get_checksum_error(kWeightsFileName));
    CHECK(expand_glob(fixture.get_path() / (fixture.get_weights_blob_path() + '*')).empty());
  }
  SUBCASE("a small file fails its git blob checksum") {
    std::string& config = fixture.files.at("config.json").bytes;
    config += ' ';
    CHECK_CONTAINS(fixture.run_download().err, fixture.get_checksum_error("config.json"));
    config.pop_back();
  }
  SUBCASE("the body exceeds the declared size") {
    fixture.response_mutators = {[](const std::string& response) { return make_http_response(200, {}, response); }};
    CHECK_CONTAINS(fixture.run_download().err, "exceeds its declared size");
  }
  SUBCASE("a previous run left a corrupted partial file") {
    fixture.write_contents(fixture.get_weights_blob_path() + ".incomplete", "rubbish");
  }
  fixture.check_download_succeeds();
}

TEST_CASE("the access token is sent only to the hub host") {
  MockHubFixture fixture;
  fixture.write_contents("home/token", "from-file\r\n");
  std::string expected = "Bearer from-file";
  SUBCASE("token file and a redirect within the hub") { fixture.check_download_succeeds({}, "someone/renamed"); }
  SUBCASE("HF_TOKEN environment variable") {
    fixture.check_download_succeeds("HF_TOKEN=from-variable");
    expected = "Bearer from-variable";
  }
  SUBCASE("implicit token disabled") {
    fixture.check_download_succeeds("HF_HUB_DISABLE_IMPLICIT_TOKEN=yes");
    expected = "";
  }
  for (const Request& request : fixture.hub_server.take_requests())
    CHECK(request.get_header("Authorization") == expected);
  CHECK(fixture.cdn_server.take_requests().at(0).text.find("from-") == std::string::npos);
}

TEST_CASE("an unusable hub model is rejected with the cause before any weights are downloaded") {
  MockHubFixture fixture;
  const auto check_rejected = [](const TemporaryDirectory::CommandResult& result, const char* message) {
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, message);
  };
  check_rejected(fixture.run_download("TRANSFORMERS_OFFLINE=True"),
                 "is not in the cache home/hub; unset HF_HUB_OFFLINE");
  check_rejected(fixture.run_download("HF_TOKEN='two\nlines'"), "contains whitespace or other invalid characters");
  check_rejected(fixture.run_download("HF_ENDPOINT=mirror"), "starts with https://");
  for (const char* path : {"gpt2-125m", "a/b/c", "../small", "models/a.bin", "someone/small@../../x"}) {
    check_rejected(fixture.run_download({}, path), "is not a file, directory, preset or hub name");
  }
  CHECK(fixture.hub_server.take_requests().empty());
  CHECK_FALSE(is_hub_model_id("someone/" + std::string(300, 'a')));

  check_rejected(fixture.run_download({}, "nobody/small"), "for a private or gated model set HF_TOKEN");
  fixture.add_file("pytorch_model.bin", "PK");
  fixture.files.erase(kWeightsFileName);
  check_rejected(fixture.run_download(), "only pickled weights");
  fixture.add_file(kWeightsFileName, "weights");
  fixture.add_file("config.json", R"({"model_type": "llama"})");
  check_rejected(fixture.run_download({}, "someone/other"), "model_type is \"llama\"");
  CHECK(fixture.cdn_server.take_requests().empty());
}

TEST_CASE("messages display a cache snapshot path as its repository name") {
  CHECK(get_display_name("hub/models--someone--small/snapshots/0123") == "someone/small");
  CHECK(get_display_name("runs/snapshots/0123") == "runs/snapshots/0123");
}

TEST_CASE("the GPT-2 tokenizer is requested from the hub only for text data") {
  MockHubFixture fixture;
  fixture.write_contents("small.json", R"({"n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1})");
  fixture.write_contents("shards/a.bin", make_shard({1, 2, 3, 4, 50256}));
  fixture.write_contents("a.txt", "text");
  const std::string train = "kiln train --device cpu --model small.json --steps 1 --batch 1 --data ";
  CHECK(fixture.run_with_hub(train + "shards && kiln plan --model gpt2-124m --arch sm_90").exit_code == 0);
  CHECK(fixture.run_with_hub("gzip shards/a.bin && touch shards/plot.png && " + train + "shards").exit_code == 0);
  CHECK(fixture.hub_server.take_requests().empty());
  CHECK_CONTAINS(fixture.run_with_hub(train + "a.txt").err, "openai-community/gpt2/resolve/main/tokenizer_config.json");
}

TEST_CASE("the next command completes a partially downloaded tokenizer") {
  MockHubFixture fixture;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json"}) {
    fixture.add_file(name, read_file(get_fixtures_directory() / "format_1/whole/model" / name));
  }
  fixture.write_contents("a.txt", "text");
  const std::string tokenize = "kiln tokenize a.txt --tokenizer someone/small --out a.bin";
  std::string& tokenizer_config = fixture.files.at("tokenizer_config.json").bytes;
  tokenizer_config.front() = ' ';
  CHECK_CONTAINS(fixture.run_with_hub(tokenize).err, "tokenizer_config.json");
  tokenizer_config.front() = '{';
  CHECK(fixture.run_with_hub(tokenize).exit_code == 0);
  CHECK(fs::exists(fixture.get_path() / kModelCachePath / "snapshots" / fixture.commit / "tokenizer_config.json"));
}

}  // namespace kiln::test
