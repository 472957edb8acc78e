#pragma once

#include "base/os/files.hpp"

namespace kiln {

/// Returns a self-contained HTML report, without scripts, on `run_directories`. `x_axis` is step, tokens or seconds.
std::string render_report_page(const std::vector<fs::path>& run_directories, const std::string& x_axis);

}  // namespace kiln
