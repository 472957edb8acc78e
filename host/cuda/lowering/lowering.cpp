#include "cuda/lowering/lowering.hpp"

#include <fmt/ranges.h>

#include <utility>

#include "base/error.hpp"
#include "graph/program.hpp"

namespace kiln::cuda {
namespace {

void check_argument_dtype(const Tensor& tensor, const std::vector<DType>& expected_dtypes) {
  if (!tensor || std::count(expected_dtypes.begin(), expected_dtypes.end(), tensor.dtype) > 0) return;
  std::vector<std::string_view> expected_names;
  expected_names.reserve(expected_dtypes.size());
  for (const DType dtype : expected_dtypes) expected_names.push_back(get_name(dtype));
  throw_runtime_error("a kernel argument requires {}; got a [{}, {}] tensor of {}", fmt::join(expected_names, " or "),
                      tensor.row_count, tensor.column_count, get_name(tensor.dtype));
}

}  // namespace

void* Lowering::get_untyped_pointer(const Tensor& tensor, const std::vector<DType>& expected_dtypes) const {
  check_argument_dtype(tensor, expected_dtypes);
  return memory_ != nullptr ? memory_->get_pointer<std::byte>(tensor) : nullptr;
}

Tensor Lowering::allocate_temporary(DType dtype, i64 row_count, i64 column_count) {
  const Tensor tensor{Tensor::kInWorkspace, workspace_bytes_, dtype, row_count, column_count};
  workspace_bytes_ += round_up(tensor.get_size_bytes(), kAlignment);
  return tensor;
}

void Lowering::move_to_side_stream(std::vector<Tensor> outputs, i64 token_count) {
  constexpr i64 kMaxTokenCount = 16384;
  constexpr i64 kMaxWorkspaceBytes = i64{128} << 20;  // the workspace stays allocated during later ops
  if (token_count <= kMaxTokenCount && workspace_bytes_ <= kMaxWorkspaceBytes)
    side_stream_range_ = {calls_.size(), std::move(outputs)};
}

void Lowering::add_cublaslt_gemm(const Gemm& op) {
  if (!gemm_workspace_) gemm_workspace_ = allocate_temporary(DType::bytes, 1, kGemmWorkspaceBytes);
  calls_.emplace_back(GemmCall{op, gemm_workspace_});
}

void Lowering::add_kernel_call(KernelCall call, DType element_dtype) {
  with_error_context(call.kernel.source_path, [&] {
    for (const Tensor& tensor : std::exchange(element_tensors_, {})) check_argument_dtype(tensor, {element_dtype});
  });
  calls_.emplace_back(std::move(call));
}

}  // namespace kiln::cuda
