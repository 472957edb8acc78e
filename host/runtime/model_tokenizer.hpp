// Finds and loads the tokenizer of a model.
#pragma once

#include "runtime/model_files.hpp"

namespace kiln {

/// Returns the argument for `load_tokenizer`. For a hub name such as `gpt2`, downloads the tokenizer files and returns
/// their cache directory. Returns any other name unchanged.
std::string resolve_tokenizer_path(const std::string& tokenizer_name);

/// Returns the first that exists of: `tokenizer_name`, the model's own tokenizer, and `bytes` or `gpt2` if vocab_size
/// matches; otherwise null. If `download_policy` is `never`, also returns null if the `gpt2` fallback is not cached.
std::shared_ptr<const Tokenizer> load_model_tokenizer(const Model& model, const std::string& tokenizer_name,
                                                      DownloadPolicy download_policy = DownloadPolicy::if_needed);

/// Returns `never` if all paths are .bin shards. They need no tokenizer, so training on them skips its download.
DownloadPolicy get_tokenizer_download_policy(const std::vector<std::string>& training_paths,
                                             const std::vector<std::string>& validation_paths);

}  // namespace kiln
