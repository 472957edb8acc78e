#pragma once

#include <array>

#include "cuda/stream.hpp"
#include "ops/layers/gemm.hpp"

struct cublasLtContext;

namespace kiln::cuda {

struct CublasLtInfo {
  fs::path path;
  size_t version = 0;  // 130100 for 13.1.0
};

/// Loads cuBLASLt on first use. If it is missing, throws an error that includes the install command.
const CublasLtInfo& get_cublaslt_info();

using CublasLtHandle = std::shared_ptr<cublasLtContext>;

CublasLtHandle make_cublaslt_handle();

/// An opaque cublasLtMatmulAlgo_t. It can be saved and reused with the same library version and GPU model.
using GemmAlgorithm = std::array<u64, 8>;

/// A GEMM's cuBLASLt descriptors and operand addresses. Copies refer to the same descriptors.
class CublasLtGemm {
 public:
  CublasLtGemm(CublasLtHandle handle, const Gemm& op, const BufferTable& memory, void* workspace);

  /// Returns up to `max_count` algorithms from cuBLASLt's heuristic, best first. All are deterministic and reduce in
  /// fp32.
  [[nodiscard]] std::vector<GemmAlgorithm> get_heuristic_algorithms(int max_count) const;

  void launch(const GemmAlgorithm& algorithm, const Stream& stream) const;

 private:
  struct Descriptors;
  std::shared_ptr<Descriptors> descriptors_;
};

}  // namespace kiln::cuda
