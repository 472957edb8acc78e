#pragma once

#include "base/option_table.hpp"
#include "data/data_settings.hpp"

namespace kiln {

void add_data_options(OptionTable& options, DataSettings& settings);

}  // namespace kiln
