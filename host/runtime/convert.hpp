#pragma once

#include "base/dtype.hpp"
#include "base/os/files.hpp"

namespace kiln {

struct ConvertSettings {
  std::string model;
  fs::path output_path;  // An llm.c file if it ends in .bin, otherwise a model directory.
  std::string tokenizer;
  DType dtype = DType::f32;
};

/// Converts one tensor at a time, without a device. Creates `output_path` atomically, and never overwrites files.
void convert_model(const ConvertSettings& settings);

}  // namespace kiln
