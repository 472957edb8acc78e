#include "formats/weights.hpp"

#include "base/error.hpp"
#include "base/json.hpp"

namespace kiln {
namespace {

constexpr const char* kIndexFileName = "model.safetensors.index.json";
constexpr size_t kMaxIndexBytes = size_t{1} << 24;

std::map<std::string, std::string> read_index(const fs::path& directory) {
  const std::string text = read_file(directory / kIndexFileName, kMaxIndexBytes);
  return with_error_context((directory / kIndexFileName).string(), [&] { return parse_shard_index(text); });
}

void check_no_pickle_weights(const std::function<bool(const char*)>& file_exists) {
  for (const char* pickle_name : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (file_exists(pickle_name)) {
      throw_invalid_input(
          "the model has only pickled weights ({}), which kiln does not load because they can execute code; load it in "
          "transformers and call save_pretrained to create {}",
          pickle_name, kWeightsFileName);
    }
  }
}

}  // namespace

Weights::Weights(const fs::path& directory) {
  std::map<std::string, std::shared_ptr<const SafetensorsFile>> files;
  const auto load_file_tensors = [&](const std::string& name) -> const StoredTensors& {
    if (!files.contains(name)) files_.push_back(files[name] = std::make_shared<SafetensorsFile>(directory / name));
    return files[name]->get_tensors();
  };
  if (fs::exists(directory / kWeightsFileName)) {
    for (const auto& [name, tensor] : load_file_tensors(kWeightsFileName)) add_tensor(name, tensor);
  } else if (fs::exists(directory / kIndexFileName)) {
    for (const auto& [name, file] : read_index(directory)) {
      const StoredTensors& shard = load_file_tensors(file);
      if (!shard.contains(name))
        throw_invalid_input("{} does not contain the tensor {}, which the index maps to it",
                            (directory / file).string(), format_json_value(name));
      add_tensor(name, shard.at(name));
    }
  } else {
    with_error_context(directory.string(), [&] {
      check_no_pickle_weights([&](const char* name) { return fs::exists(directory / name); });
      throw_invalid_input("found neither {} nor {}; for randomly initialized weights, specify the path of its {}",
                          kWeightsFileName, kIndexFileName, kConfigFileName);
    });
  }
}

void Weights::add_tensor(std::string name, const StoredTensor& tensor) {
  // Remove the prefixes added by the LM-head model class, torch.compile and DistributedDataParallel, in any order.
  for (size_t previous_size = 0; previous_size != name.size();) {
    previous_size = name.size();
    for (const std::string_view prefix : {"transformer.", "_orig_mod.", "module."}) {
      if (name.starts_with(prefix)) name.erase(0, prefix.size());
    }
  }
  const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
  if (!is_mask && !tensors_.emplace(name, tensor).second)
    throw_invalid_input("duplicate tensor {} after removing name prefixes", format_json_value(name));
}

void download_weights(HubRepository& repository) {
  const auto downloaded_file = repository.download_first_available({kWeightsFileName, kIndexFileName});
  if (!downloaded_file) {
    check_no_pickle_weights([&](const char* name) { return repository.has_remote_file(name); });
    repository.throw_missing_file(kWeightsFileName);
  }
  if (downloaded_file != kIndexFileName) return;
  for (const auto& entry : read_index(repository.get_snapshot_directory())) {
    if (!repository.download_file(entry.second)) repository.throw_missing_file(entry.second);
  }
}

}  // namespace kiln
