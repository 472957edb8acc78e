#include "support/test_conditions.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/os/files.hpp"
#include "base/text.hpp"
#include "cuda/libraries/driver.hpp"

namespace kiln::test {
namespace {

std::string missing_resource;

}  // namespace

bool has_gpu() {
  try {
    return !cuda::list_devices().empty();
  } catch (const Error&) {
    return false;
  }
}

std::set<std::string> get_required_resources() {
  std::set<std::string> resources;
  for (const std::string& resource : split_string(get_env("KILN_REQUIRE").value_or(""), ',')) {
    if (resource != "gpu" && resource != "hub")
      throw_invalid_input("KILN_REQUIRE lists the unknown resource \"{}\"; use gpu, hub or gpu,hub", resource);
    resources.insert(resource);
  }
  return resources;
}

bool check_resource(const std::string& resource, bool is_available) {
  if (is_available) return true;
  if (get_required_resources().contains(resource)) {
    FAIL_CHECK("KILN_REQUIRE lists ", resource, ", which is not available");
  } else {
    missing_resource = resource;
  }
  return false;
}

std::string take_missing_resource() { return std::exchange(missing_resource, {}); }

}  // namespace kiln::test
