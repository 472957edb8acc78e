// Identifies a kernel specialization, and checks it against the kernel's declaration in abi/.
#pragma once

#include <map>
#include <span>
#include <string>
#include <typeinfo>
#include <vector>

#include "base/dtype.hpp"
#include "base/os/files.hpp"

namespace kiln::cuda {

/// A source file and the macro definitions that specialize it. The kernel's name is the file's stem.
struct KernelSpec {
  std::string source_path;
  std::map<std::string, std::string> constants;
  std::string argument_type;  // the name of the struct in abi/ that the kernel takes, without the namespace
  size_t argument_bytes = 0;

  [[nodiscard]] std::string get_name() const { return fs::path(source_path).stem(); }
  auto operator<=>(const KernelSpec&) const = default;  // NOLINT(modernize-use-nullptr): false positive
};

/// A macro definition (-Dname=value) that a kernel is compiled with.
struct Constant {
  std::string name, value;

  Constant(const char* name, i64 number) : name(name), value(std::to_string(number)) {}
};

/// What abi/ declares for one argument struct.
struct KernelDeclaration {
  const std::type_info& argument_type;
  size_t argument_bytes;
  std::span<const char* const> kernel_paths;
  std::span<const char* const> constant_names;
};

/// Throws unless `declaration` lists `source_path`, and `constants` defines each declared constant once and no other.
KernelSpec make_kernel_spec(const KernelDeclaration& declaration, std::string source_path, DType element_dtype,
                            const std::vector<Constant>& constants);

/// `Arguments` is the struct in abi/ that the kernel takes.
template <class Arguments>
KernelSpec make_kernel_spec(std::string source_path, DType element_dtype, const std::vector<Constant>& constants = {}) {
  KernelDeclaration declaration{typeid(Arguments), sizeof(Arguments), Arguments::kKernelPaths};
  if constexpr (requires { Arguments::kConstants; }) declaration.constant_names = Arguments::kConstants;
  return make_kernel_spec(declaration, std::move(source_path), element_dtype, constants);
}

/// Returns CUDA code to append to the kernel's source. It compiles only if the kernel's sole parameter is
/// `spec.argument_type`, with the same size as on the host. It generates no instructions or data.
std::string format_signature_check(const KernelSpec& spec);

}  // namespace kiln::cuda
