#include "runtime/model_tokenizer.hpp"

#include "data/data_files.hpp"
#include "tokenizer/vocabulary.hpp"

namespace kiln {
namespace {

constexpr i64 kGpt2VocabSize = 50257;
constexpr i64 kGpt2PaddedVocabSize = 50304;  // As used by nanoGPT.

bool fetch_tokenizer(HubRepository& repository) {
  // Fetch the config files before the vocabulary, so that an interrupted download is never mistaken for a complete one.
  if (!repository.is_cached(kTokenizerFileName) && !repository.is_cached("merges.txt")) {
    for (const char* file : {kTokenizerConfigFileName, "special_tokens_map.json", "added_tokens.json"}) {
      repository.download_file(file);
    }
  }
  const auto vocab_file = repository.download_first_available({kTokenizerFileName, "vocab.json"});
  return vocab_file && (vocab_file == kTokenizerFileName || repository.download_file("merges.txt"));
}

}  // namespace

std::string resolve_tokenizer_path(const std::string& tokenizer_name) {
  if (!is_hub_model_id(tokenizer_name)) return tokenizer_name;
  HubRepository repository(tokenizer_name);
  if (!fetch_tokenizer(repository)) repository.throw_missing_file(kTokenizerFileName);
  return repository.get_snapshot_directory();
}

std::shared_ptr<const Tokenizer> load_model_tokenizer(const Model& model, const std::string& tokenizer_name,
                                                      DownloadPolicy download_policy) {
  if (!tokenizer_name.empty()) return load_tokenizer(resolve_tokenizer_path(tokenizer_name));
  if (model.weights && is_hub_model_id(model.name)) {
    // The cache directory is named after the commit, which pins the tokenizer to the revision of the weights.
    HubRepository model_repository(model.name.substr(0, model.name.find('@')) + '@' +
                                   model.directory.filename().string());
    fetch_tokenizer(model_repository);
  }
  if (!model.directory.empty() &&
      (fs::exists(model.directory / kTokenizerFileName) || fs::exists(model.directory / "vocab.json"))) {
    return load_tokenizer(model.directory);
  }
  const i64 vocab_size = model.config.vocab_size;
  if (vocab_size == make_byte_tokenizer()->get_vocab_size()) return make_byte_tokenizer();
  if (vocab_size != kGpt2VocabSize && vocab_size != kGpt2PaddedVocabSize) return nullptr;
  if (HubRepository gpt2_repository("gpt2", DownloadPolicy::never);
      download_policy == DownloadPolicy::never && !fetch_tokenizer(gpt2_repository))
    return nullptr;
  return load_tokenizer(resolve_tokenizer_path("gpt2"));
}

DownloadPolicy get_tokenizer_download_policy(const std::vector<std::string>& training_paths,
                                             const std::vector<std::string>& validation_paths) {
  return !training_paths.empty() && all_have_shard_extension(training_paths) &&
                 all_have_shard_extension(validation_paths)
             ? DownloadPolicy::never
             : DownloadPolicy::if_needed;
}

}  // namespace kiln
