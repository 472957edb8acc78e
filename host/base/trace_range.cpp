#include "base/trace_range.hpp"

#include <nvtx3/nvToolsExt.h>

namespace kiln {

TraceRange::TraceRange(const char* name) { nvtxRangePushA(name); }

TraceRange::~TraceRange() { nvtxRangePop(); }

}  // namespace kiln
