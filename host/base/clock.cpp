#include "base/clock.hpp"

#include <unistd.h>

#include <ctime>

#include "base/os/files.hpp"
#include "base/text.hpp"

namespace kiln {

double get_process_uptime_seconds() {
  // starttime is field 22 of /proc/self/stat. Fields are counted from the end of comm, which may contain spaces.
  const std::string stat = read_file("/proc/self/stat");
  const double start_ticks = std::stod(split_string(stat.substr(stat.rfind(')') + 2), ' ').at(19));
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec) -
         start_ticks / static_cast<double>(sysconf(_SC_CLK_TCK));
}

}  // namespace kiln
