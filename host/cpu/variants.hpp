// The CPU's SIMD variants. An op without a run_simd overload runs its reference implementation.
#pragma once

#include "ops/op.hpp"

namespace kiln::cpu {

void run_simd(const Embedding& op, const BufferTable& memory);
void run_simd(const EmbeddingBackward& op, const BufferTable& memory);
void run_simd(const Norm& op, const BufferTable& memory);
void run_simd(const NormBackward& op, const BufferTable& memory);
void run_simd(const Gemm& op, const BufferTable& memory);
void run_simd(const GemmBiasAct& op, const BufferTable& memory);
void run_simd(const GemmBiasActBackward& op, const BufferTable& memory);
void run_simd(const GatedActivation& op, const BufferTable& memory);
void run_simd(const GatedActivationBackward& op, const BufferTable& memory);
void run_simd(const Attention& op, const BufferTable& memory);
void run_simd(const AttentionBackward& op, const BufferTable& memory);
void run_simd(const DecodeAttention& op, const BufferTable& memory);
void run_simd(const LinearCrossEntropy& op, const BufferTable& memory);
void run_simd(const DecodeLinear& op, const BufferTable& memory);
void run_simd(const SampleToken& op, const BufferTable& memory);
void run_simd(const Sum& op, const BufferTable& memory);
void run_simd(const AdamW& op, const BufferTable& memory);

template <class Inner>
void run_simd(const WithFp8<Inner>& op, const BufferTable& memory) {
  op.run_and_quantize(memory,
                      [](const Inner& inner, const BufferTable& inner_memory) { run_simd(inner, inner_memory); });
}

}  // namespace kiln::cpu
