// Downloads single files from the Hugging Face Hub, or from the mirror set by HF_ENDPOINT.
#pragma once

#include "abi/common.h"
#include "base/os/files.hpp"
#include "hub/http.hpp"

namespace kiln {

/// Metadata of a file on the Hub, from the response to a HEAD request.
struct RemoteFileMetadata {
  bool exists = false;
  std::string commit_hash;  // some mirrors omit it if the file does not exist
  std::string checksum;     // the ETag (SHA-256 or git blob SHA-1); also the blob's file name in the cache
  i64 size = 0;
};

/// Returns HF_HOME, the directory that contains the Hugging Face token and cache.
fs::path get_hf_home();

/// Returns whether HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set to a true value.
bool is_offline_mode();

bool is_commit_hash(std::string_view text);

std::string make_hub_url(const std::string& repo_id, const std::string& revision, const std::string& filename);

RemoteFileMetadata parse_metadata(const std::string& url, const HttpResponse& response);

RemoteFileMetadata fetch_metadata(const std::string& url);

/// Downloads `url` to `path`.incomplete, resuming if that file exists, and renames it to `path` once the checksum
/// matches. The caller must hold the file lock. `label` identifies the file in progress messages.
void download_blob(const std::string& url, const RemoteFileMetadata& metadata, const fs::path& path,
                   const std::string& label);

}  // namespace kiln
