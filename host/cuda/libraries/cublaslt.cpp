#include "cuda/libraries/cublaslt.hpp"

#include <cublasLt.h>

#include "base/error.hpp"
#include "cuda/lowering/lowering.hpp"

namespace kiln::cuda {

template <class Signature>
void check_status(cublasStatus_t status, const LibraryFunction<Signature>& function);

namespace {

struct CublasLt {
  SharedLibrary library = open_toolkit_library("cublasLt");
  KILN_FUNCTION(cublasLtGetVersion);
  KILN_FUNCTION(cublasLtGetStatusString);
  KILN_FUNCTION(cublasLtCreate);
  KILN_FUNCTION(cublasLtDestroy);
  KILN_FUNCTION(cublasLtMatmulDescCreate);
  KILN_FUNCTION(cublasLtMatmulDescDestroy);
  KILN_FUNCTION(cublasLtMatmulDescSetAttribute);
  KILN_FUNCTION(cublasLtMatrixLayoutCreate);
  KILN_FUNCTION(cublasLtMatrixLayoutDestroy);
  KILN_FUNCTION(cublasLtMatrixLayoutSetAttribute);
  KILN_FUNCTION(cublasLtMatmulPreferenceCreate);
  KILN_FUNCTION(cublasLtMatmulPreferenceDestroy);
  KILN_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  KILN_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  KILN_FUNCTION(cublasLtMatmul);
  CublasLtInfo info{library.get_path(), cublasLtGetVersion.unchecked()};
};

const CublasLt& get_cublaslt_api() {
  static const CublasLt api;
  return api;
}

cudaDataType to_cuda_data_type(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

}  // namespace

/// cuBLASLt is column-major, so each row-major tensor is described as its transpose.
struct MatrixOperand {
  void* address;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> layout;

  MatrixOperand(const Tensor& tensor, i64 batch_size, const BufferTable& memory) : address(memory.get_pointer(tensor)) {
    cublasLtMatrixLayout_t raw_layout = nullptr;
    get_cublaslt_api().cublasLtMatrixLayoutCreate(&raw_layout, to_cuda_data_type(tensor.dtype), tensor.column_count,
                                                  tensor.row_count / batch_size, tensor.column_count);
    layout = make_shared_handle(raw_layout, get_cublaslt_api().cublasLtMatrixLayoutDestroy);
    if (batch_size == 1) return;
    const auto batch_count = static_cast<i32>(batch_size);
    const i64 batch_stride = tensor.size() / batch_size;
    get_cublaslt_api().cublasLtMatrixLayoutSetAttribute(raw_layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch_count,
                                                        sizeof batch_count);
    get_cublaslt_api().cublasLtMatrixLayoutSetAttribute(raw_layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                        &batch_stride, sizeof batch_stride);
  }
};

template <class Signature>
void check_status(cublasStatus_t status, const LibraryFunction<Signature>& function) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw_runtime_error("{} failed: {}", function.name, get_cublaslt_api().cublasLtGetStatusString.unchecked(status));
}

const CublasLtInfo& get_cublaslt_info() { return get_cublaslt_api().info; }

CublasLtHandle make_cublaslt_handle() {
  cublasLtHandle_t handle = nullptr;
  get_cublaslt_api().cublasLtCreate(&handle);
  return make_shared_handle(handle, get_cublaslt_api().cublasLtDestroy);
}

/// cuBLASLt computes out^T = op.b^T * op.a^T, so its operand A is op.b and its operand B is op.a.
struct CublasLtGemm::Descriptors {
  CublasLtHandle handle;
  MatrixOperand a, b, out;
  const void* c;  // null if there is no C operand
  float alpha, c_scale;
  void* workspace;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> matmul_desc;
};

CublasLtGemm::CublasLtGemm(CublasLtHandle handle, const Gemm& op, const BufferTable& memory, void* workspace)
    : descriptors_(std::make_shared<Descriptors>(Descriptors{std::move(handle),
                                                             {op.b, op.batch_count, memory},
                                                             {op.a, op.batch_count, memory},
                                                             {op.out, op.batch_count, memory},
                                                             memory.get_pointer(op.accumulate ? op.out : op.residual),
                                                             op.scale,
                                                             op.residual_scale,
                                                             workspace})) {
  cublasLtMatmulDesc_t matmul_desc = nullptr;
  get_cublaslt_api().cublasLtMatmulDescCreate(&matmul_desc, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  descriptors_->matmul_desc = make_shared_handle(matmul_desc, get_cublaslt_api().cublasLtMatmulDescDestroy);
  const auto set_attribute = [&]<class T>(cublasLtMatmulDescAttributes_t attribute, const T& value) {
    get_cublaslt_api().cublasLtMatmulDescSetAttribute(matmul_desc, attribute, &value, sizeof(T));
  };
  set_attribute(CUBLASLT_MATMUL_DESC_TRANSA, op.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set_attribute(CUBLASLT_MATMUL_DESC_TRANSB, op.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (op.a_scale) {
    set_attribute(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, memory.get_pointer(op.b_scale));
    set_attribute(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, memory.get_pointer(op.a_scale));
    // FP8 fast accumulation keeps about 14 bits. That suffices when K is a layer dimension, but not for weight
    // gradients (fp32 output), where K is the token count.
    set_attribute(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(op.out.dtype != DType::f32));
  }
  if (op.bias) {
    set_attribute(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set_attribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, memory.get_pointer(op.bias));
  }
}

std::vector<GemmAlgorithm> CublasLtGemm::get_heuristic_algorithms(int max_count) const {
  cublasLtMatmulPreference_t preference = nullptr;
  get_cublaslt_api().cublasLtMatmulPreferenceCreate(&preference);
  const auto preference_guard = make_shared_handle(preference, get_cublaslt_api().cublasLtMatmulPreferenceDestroy);
  const u64 workspace_bytes = kGemmWorkspaceBytes;
  const u32 reduction_scheme_mask = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  get_cublaslt_api().cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                          &workspace_bytes, sizeof workspace_bytes);
  get_cublaslt_api().cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                          &reduction_scheme_mask, sizeof reduction_scheme_mask);

  const Descriptors& descriptors = *descriptors_;
  std::vector<cublasLtMatmulHeuristicResult_t> results(max_count);
  int result_count = 0;
  get_cublaslt_api().cublasLtMatmulAlgoGetHeuristic(
      descriptors.handle.get(), descriptors.matmul_desc.get(), descriptors.a.layout.get(), descriptors.b.layout.get(),
      descriptors.out.layout.get(), descriptors.out.layout.get(), preference, max_count, results.data(), &result_count);
  if (result_count == 0) throw_runtime_error("cuBLASLt has no algorithm for this GEMM");
  std::vector<GemmAlgorithm> algorithms(result_count);
  for (int i = 0; i < result_count; ++i) algorithms[i] = std::bit_cast<GemmAlgorithm>(results[i].algo);
  return algorithms;
}

void CublasLtGemm::launch(const GemmAlgorithm& algorithm, const Stream& stream) const {
  const Descriptors& descriptors = *descriptors_;
  const float beta = descriptors.c != nullptr ? descriptors.c_scale : 0;
  const auto algo = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  get_cublaslt_api().cublasLtMatmul(descriptors.handle.get(), descriptors.matmul_desc.get(), &descriptors.alpha,
                                    descriptors.a.address, descriptors.a.layout.get(), descriptors.b.address,
                                    descriptors.b.layout.get(), &beta,
                                    descriptors.c != nullptr ? descriptors.c : descriptors.out.address,
                                    descriptors.out.layout.get(), descriptors.out.address, descriptors.out.layout.get(),
                                    &algo, descriptors.workspace, kGemmWorkspaceBytes, stream.get());
}

}  // namespace kiln::cuda
