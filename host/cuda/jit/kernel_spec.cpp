#include "cuda/jit/kernel_spec.hpp"

#include <cxxabi.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "base/error.hpp"

namespace kiln::cuda {
namespace {

std::string get_unqualified_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> demangled(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                         std::free);
  const std::string_view name = demangled.get();
  return std::string(name.substr(name.rfind(':') + 1));
}

}  // namespace

KernelSpec make_kernel_spec(const KernelDeclaration& declaration, std::string source_path, DType element_dtype,
                            const std::vector<Constant>& constants) {
  KernelSpec spec{.source_path = std::move(source_path),
                  .constants = {{"ELEMENT", element_dtype == DType::bf16 ? "bf16" : "float"}},
                  .argument_type = get_unqualified_name(declaration.argument_type),
                  .argument_bytes = declaration.argument_bytes};
  if (std::count(declaration.kernel_paths.begin(), declaration.kernel_paths.end(), spec.source_path) == 0) {
    throw_runtime_error("{} does not take {}, which is declared for {}", spec.source_path, spec.argument_type,
                        fmt::join(declaration.kernel_paths, ", "));
  }
  std::vector<std::string_view> names;
  for (const Constant& constant : constants) {
    names.emplace_back(constant.name);
    spec.constants[constant.name] = constant.value;
  }
  const auto& declared_names = declaration.constant_names;
  const std::vector<std::string_view> expected_names(declared_names.begin(), declared_names.end());
  if (!std::is_permutation(names.begin(), names.end(), expected_names.begin(), expected_names.end())) {
    throw_runtime_error("{}: {} declares the constants [{}]; got [{}]", spec.source_path, spec.argument_type,
                        fmt::join(expected_names, ", "), fmt::join(names, ", "));
  }
  return spec;
}

std::string format_signature_check(const KernelSpec& spec) {
  // Qualified lookup finds the enumerator {0} only if the kernel is missing, so that case fails the assertion too.
  // kMatches is an enumerator because NVRTC emits a static constexpr member as a device variable.
  return fmt::format(R"(
#line 1 "kernel signature check"
namespace kiln {{ struct {1}; }}
namespace kiln_signature_check {{ enum {{ {0} }}; }}
using namespace kiln_signature_check;
template <class Function, class Arguments> struct KilnSignature {{ enum {{ kMatches = false }}; }};
template <class Arguments> struct KilnSignature<void(Arguments), Arguments> {{
  enum {{ kMatches = sizeof(Arguments) == {2} }};
}};
static_assert(KilnSignature<decltype(::{0}), kiln::{1}>::kMatches,
              "the file must define the kernel void {0}(const {1} args), with the {2}-byte struct from abi/");
)",
                     spec.get_name(), spec.argument_type, spec.argument_bytes);
}

}  // namespace kiln::cuda
