#pragma once

#include <string>

namespace kiln {

enum class DataFormat { automatic, text, json_lines, ids16, ids32 };

/// Options for parsing the files of a dataset.
struct DataSettings {
  DataFormat format = DataFormat::automatic;
  std::string text_field;  // if empty: prompt and completion when a record has both, otherwise "text"
  std::string prompt_field = "prompt";
  std::string completion_field = "completion";
};

}  // namespace kiln
