#pragma once

#include <string_view>

#include "data/data_settings.hpp"

namespace kiln {

/// One JSON Lines document. Only `text` is included in the loss.
struct Record {
  std::string prompt, text;
};

Record parse_record(std::string_view line, const DataSettings& settings);

}  // namespace kiln
