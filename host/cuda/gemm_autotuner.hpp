#pragma once

#include "cuda/jit/kernel.hpp"
#include "cuda/libraries/cublaslt.hpp"

namespace kiln::cuda {

/// The checksum kernel is used only by the autotuner. It is the only kernel that no op launches.
KernelSpec get_checksum_kernel_spec();

/// Selects a cuBLASLt algorithm for each GEMM shape and caches the selection on disk.
///
/// Selecting by timing alone would make results depend on timing noise. Only algorithms whose output is bitwise
/// identical to that of cuBLASLt's first heuristic result are benchmarked, so results do not depend on the selection or
/// the cache.
class GemmAutotuner {
 public:
  using KernelLookup = std::function<const Kernel&(const KernelSpec&)>;

  GemmAutotuner(CublasLtHandle handle, Stream stream, DiskCache cache, std::string device_key,
                KernelLookup find_kernel);

  /// Returns the kernels that select_algorithm launches for `op`, so that all kernels compile in one batch.
  std::vector<KernelSpec> get_required_kernels(const Gemm& op);

  /// Benchmarks on separately allocated buffers, so the operands of `gemm` are not modified.
  GemmAlgorithm select_algorithm(const Gemm& op, const CublasLtGemm& gemm);

 private:
  [[nodiscard]] std::string make_cache_key(const Gemm& op) const;
  bool load_cached(const std::string& key);
  GemmAlgorithm benchmark_algorithms(Gemm op, std::vector<GemmAlgorithm> candidates);

  CublasLtHandle handle_;
  Stream stream_;
  DiskCache cache_;
  std::string device_key_;
  KernelLookup find_kernel_;
  std::map<std::string, GemmAlgorithm> selected_algorithms_;
};

}  // namespace kiln::cuda
