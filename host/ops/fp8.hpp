// The ops that produce FP8 GEMM operands. math/fp8.h describes the scaling scheme and the layout.
#pragma once

#include <algorithm>
#include <array>

#include "ops/layers/attention.hpp"
#include "ops/layers/gated_activation.hpp"
#include "ops/layers/gemm.hpp"
#include "ops/layers/norm.hpp"

namespace kiln {

/// The row-major and transposed FP8 copies of a matrix. A default-constructed Fp8Copy is absent.
struct Fp8Copy {
  Tensor row_major, transposed;
  Tensor scale;  // an Fp8Scale

  explicit operator bool() const { return static_cast<bool>(row_major); }

  /// Returns `operands` with row_major, transposed and scale appended.
  Operands append_operands(Operands operands);
  /// Quantizes the fp32 matrix `values` into both copies and updates the amax in `scale`.
  void store_quantized(const BufferTable& memory, const float* values) const;
  void make_test_scale(const BufferTable& memory) const;
  bool operator==(const Fp8Copy&) const = default;
};

/// Quantizes `values` to row-major and transposed FP8 copies.
struct QuantizeFp8 {
  static constexpr std::string_view name = "quantize_fp8";
  Tensor values;
  Fp8Copy fp8;

  Operands get_operands() { return fp8.append_operands({{"values", &values, Access::read}}); }
  void run_reference(const BufferTable& memory) const { fp8.store_quantized(memory, memory.get_pointer(values)); }
  void make_test_inputs(const BufferTable& memory) const { fp8.make_test_scale(memory); }
  bool operator==(const QuantizeFp8&) const = default;
};

/// The output of an op that GEMMs consume, and whether any other op also reads it.
struct GemmInput {
  Tensor& tensor;
  bool has_other_readers = false;
  bool is_gradient = false;
};

inline GemmInput get_gemm_input(Norm& op) { return {op.out}; }
inline GemmInput get_gemm_input(Attention& op) { return {op.out, true}; }
inline GemmInput get_gemm_input(GemmBiasAct& op) { return {op.gemm.out}; }
inline GemmInput get_gemm_input(GatedActivation& op) { return {op.out}; }
inline GemmInput get_gemm_input(GatedActivationBackward& op) { return {op.d_x, false, true}; }
inline GemmInput get_gemm_input(NormBackward& op) { return {op.d_branch ? op.d_branch : op.d_sum, !op.d_branch, true}; }
inline GemmInput get_gemm_input(AttentionBackward& op) { return {op.d_qkv, false, true}; }
inline GemmInput get_gemm_input(GemmBiasActBackward& op) { return {op.gemm.out, false, true}; }

/// An op that also writes an FP8 copy of its get_gemm_input() tensor. If that tensor has no other readers, it is not
/// an operand: its buffer is Tensor::kInWorkspace, and a fused variant never writes it.
template <class Inner>
struct WithFp8 {
  static constexpr auto kNameCharacters = [] {
    std::array<char, Inner::name.size() + 4> characters{};
    std::copy_n("+fp8", 4, std::copy(Inner::name.begin(), Inner::name.end(), characters.begin()));
    return characters;
  }();
  static constexpr std::string_view name{kNameCharacters.data(), kNameCharacters.size()};
  Inner inner;
  Fp8Copy fp8;

  [[nodiscard]] Tensor get_output() const {
    Inner inner_copy = inner;
    return get_gemm_input(inner_copy).tensor;
  }

  [[nodiscard]] double count_flops() const requires requires { inner.count_flops(); }
  { return inner.count_flops(); }
  Operands get_operands() { return fp8.append_operands(inner.get_operands()); }

  /// Calls run_inner(inner, memory) with an fp32 buffer for the output, then quantizes that output to FP8.
  template <class RunFunction>
  void run_and_quantize(const BufferTable& memory, RunFunction run_inner) const {
    std::vector<float> fp32_output(get_output().buffer_index == Tensor::kInWorkspace ? get_output().size() : 0);
    const BufferTable scratch_memory{memory.buffers, reinterpret_cast<std::byte*>(fp32_output.data())};
    Inner fp32_op = inner;
    get_gemm_input(fp32_op).tensor.dtype = DType::f32;
    run_inner(fp32_op, scratch_memory);
    fp8.store_quantized(memory, scratch_memory.get_pointer(get_output()));
  }

  void run_reference(const BufferTable& memory) const {
    run_and_quantize(memory,
                     [](const Inner& op, const BufferTable& scratch_memory) { op.run_reference(scratch_memory); });
  }

  void make_test_indices(const BufferTable& memory) const {
    if constexpr (requires { inner.make_test_indices(memory); }) inner.make_test_indices(memory);
  }

  void make_test_inputs(const BufferTable& memory) const {
    if constexpr (requires { inner.make_test_inputs(memory); }) inner.make_test_inputs(memory);
    fp8.make_test_scale(memory);
  }
  bool operator==(const WithFp8&) const = default;
};

/// Delayed scaling: after the micro-steps of a training step, checks every FP8 scale and computes its next value.
struct UpdateFp8Scales {
  static constexpr std::string_view name = "update_fp8_scales";
  Tensor forward_scales, gradient_scales;  // [tensor count, 4]: one Fp8Scale per e4m3 tensor and per e5m2 tensor
  Tensor status;                           // an Fp8ScaleStatus

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;
  bool operator==(const UpdateFp8Scales&) const = default;
};

}  // namespace kiln
