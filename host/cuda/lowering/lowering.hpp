#pragma once

#include <algorithm>
#include <type_traits>
#include <variant>

#include "abi/attention_bounds.h"
#include "abi/fp8.h"
#include "abi/int8.h"
#include "cuda/jit/compiler.hpp"
#include "ops/op.hpp"

namespace kiln::cuda {

struct KernelCall {
  KernelSpec kernel;
  std::string argument;  // the bytes of the kernel's argument struct
};

/// A GEMM that cuBLASLt executes.
struct GemmCall {
  Gemm op;
  Tensor workspace;
};

struct MemsetCall {
  Tensor values;
};

using Call = std::variant<KernelCall, GemmCall, MemsetCall, Collective>;

template <class T, class... Types>
constexpr bool kIsAnyOf = (std::is_same_v<T, Types> || ...);

/// Returns the dtypes of the tensors that a T* in an argument struct may point to.
template <class T>
std::vector<DType> get_pointee_dtypes() {
  if (kIsAnyOf<T, float, Fp8Scale, Fp8ScaleStatus, ColumnStats>) return {DType::f32};
  if (kIsAnyOf<T, bf16>) return {DType::bf16};
  if (kIsAnyOf<T, Element>) return {DType::f32, DType::bf16};
  if (kIsAnyOf<T, u8>) return {DType::e4m3, DType::e5m2};
  if (kIsAnyOf<T, i8>) return {DType::i8};
  if (kIsAnyOf<T, i32, u32, u64, AttentionBounds>) return {DType::i32};
  static_assert(!std::is_void_v<T>, "use get_untyped_pointer");
  return {DType::bytes};  // any other struct
}

/// Collects the calls that a variant lowers an op to. The same lowering function runs twice: with a null `memory`
/// during planning, to determine the kernels and workspace size, and with real addresses during binding. The two
/// therefore agree, and planning already checks every call against the declarations in abi/.
class Lowering {
 public:
  /// Converts implicitly to the pointer type of a field in a kernel's argument struct, and checks the tensor's dtype.
  struct Address {
    Lowering& lowering;
    Tensor tensor;

    template <class T>
    operator T*() const {  // NOLINT(google-explicit-constructor)
      using Pointee = std::remove_const_t<T>;
      if (std::is_same_v<Pointee, Element> && tensor) lowering.element_tensors_.push_back(tensor);
      return static_cast<T*>(lowering.get_untyped_pointer(tensor, get_pointee_dtypes<Pointee>()));
    }
  };

  /// The calls from `first_call_index` on may run on the side stream. They write only `outputs` and the workspace.
  struct SideStreamRange {
    size_t first_call_index;
    std::vector<Tensor> outputs;
  };

  explicit Lowering(const Target& target, const BufferTable* memory = nullptr) : target_(target), memory_(memory) {}

  [[nodiscard]] const Target& get_target() const { return target_; }

  [[nodiscard]] Address get_pointer(const Tensor& tensor) { return {*this, tensor}; }

  /// For a field whose type does not determine the dtype. Throws if `tensor` is present with none of `expected_dtypes`.
  [[nodiscard]] void* get_untyped_pointer(const Tensor& tensor, const std::vector<DType>& expected_dtypes) const;

  [[nodiscard]] DropoutParams make_dropout_params(const Dropout& dropout) {
    return {get_pointer(dropout.state), dropout.op_id, dropout.dropout_p};
  }

  /// Allocates a tensor in the workspace, for intermediate results between this op's calls.
  Tensor allocate_temporary(DType dtype, i64 row_count, i64 column_count);
  float* allocate_float_workspace(i64 element_count) {
    return get_pointer(allocate_temporary(DType::f32, 1, element_count));
  }

  /// Moves the op's remaining calls to the side stream, where they overlap later ops, if `token_count` <= 16384 (too
  /// few for one kernel to saturate the GPU) and the workspace is at most 128 MiB. These calls must write only
  /// `outputs`, which should not be needed soon.
  void move_to_side_stream(std::vector<Tensor> outputs, i64 token_count);
  void keep_on_main_stream() { side_stream_range_.reset(); }

  /// Throws if `Arguments` is not declared with `source_path` and `constants`, or if an Element* obtained since the
  /// previous kernel was added points to a tensor that does not have `element_dtype`.
  template <class Arguments>
  void add_kernel(std::string source_path, DType element_dtype, const std::vector<Constant>& constants,
                  const Arguments& arguments) {
    add_kernel_call({make_kernel_spec<Arguments>(std::move(source_path), element_dtype, constants),
                     std::string(to_byte_view(std::span(&arguments, 1)))},
                    element_dtype);
  }

  void add_cublaslt_gemm(const Gemm& op);
  void add_memset(const Tensor& values) { calls_.emplace_back(MemsetCall{values}); }
  void add_collective(const Collective& op) { calls_.emplace_back(op); }

  [[nodiscard]] const std::vector<Call>& get_calls() const { return calls_; }
  [[nodiscard]] i64 get_workspace_bytes() const { return workspace_bytes_; }
  [[nodiscard]] const std::optional<SideStreamRange>& get_side_stream_range() const { return side_stream_range_; }

 private:
  void add_kernel_call(KernelCall call, DType element_dtype);

  Target target_;
  const BufferTable* memory_;
  std::vector<Call> calls_;
  std::vector<Tensor> element_tensors_;  // converted to Element* for the next kernel
  i64 workspace_bytes_ = 0;
  Tensor gemm_workspace_;
  std::optional<SideStreamRange> side_stream_range_;
};

/// The cuBLASLt workspace size that NVIDIA recommends for Hopper and later. It is also sufficient for older GPUs.
constexpr i64 kGemmWorkspaceBytes = i64{32} << 20;

}  // namespace kiln::cuda
