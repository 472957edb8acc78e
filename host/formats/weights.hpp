// A model's saved weights, memory-mapped, with the same tensor names for every file format.
#pragma once

#include <memory>

#include "formats/safetensors.hpp"
#include "hub/hub.hpp"

namespace kiln {

constexpr const char* kConfigFileName = "config.json";
constexpr const char* kWeightsFileName = "model.safetensors";

/// Layout of a linear layer's weight: [in_features, out_features] or its transpose. kiln and llm.c use `out_by_in`.
enum class WeightLayout { in_by_out, out_by_in };

class Weights {
 public:
  /// Loads model.safetensors from `directory`, or else the shards listed in model.safetensors.index.json.
  explicit Weights(const fs::path& directory);

  /// `tensors` point into `file`.
  Weights(std::shared_ptr<const void> file, StoredTensors tensors, WeightLayout layout)
      : files_{std::move(file)}, tensors_(std::move(tensors)), layout_(layout) {}

  /// Keyed by Hugging Face tensor name without wrapper prefixes, for example `h.0.ln_1.weight`.
  [[nodiscard]] const StoredTensors& get_tensors() const { return tensors_; }
  [[nodiscard]] WeightLayout get_layout() const { return layout_; }

 private:
  void add_tensor(std::string name, const StoredTensor& tensor);

  std::vector<std::shared_ptr<const void>> files_;
  StoredTensors tensors_;
  WeightLayout layout_ = WeightLayout::in_by_out;
};

/// Downloads the files that `Weights` reads into the snapshot directory of `repository`.
void download_weights(HubRepository& repository);

}  // namespace kiln
