// An op is a plain struct with these members:
//   name, get_operands()   its name, and the tensors that it reads and writes
//   run_reference()        the simplest fp32 implementation, against which every other variant is checked
//   count_flops()          optional: the floating-point operation count of a compute-bound op
//   make_test_indices()    optional: makes random integer inputs valid, for checks and benchmarks
//   make_test_inputs()     optional: runs next and does the same for the other inputs, for checks
//   operator==             defaulted: tells the kernel tools which recorded ops are duplicates
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "ops/collectives.hpp"
#include "ops/fp8.hpp"
#include "ops/inference/decode_linear.hpp"
#include "ops/inference/int8.hpp"
#include "ops/inference/kv_cache.hpp"
#include "ops/inference/sampling.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/embedding.hpp"
#include "ops/layers/gated_activation.hpp"
#include "ops/layers/gemm.hpp"
#include "ops/layers/loss.hpp"
#include "ops/layers/norm.hpp"
#include "ops/optimizer/ema.hpp"
#include "ops/optimizer/muon.hpp"
#include "ops/optimizer/weights.hpp"
#include "ops/reduce.hpp"

namespace kiln {

using Op =
    std::variant<Embedding, EmbeddingBackward, Norm, NormBackward, Gemm, GemmBiasAct, GemmBiasActBackward, Attention,
                 AttentionBackward, WriteKvCache, DecodeAttention, CopyKvCache, GatedActivation,
                 GatedActivationBackward, ComputeAttentionBounds, QkNormRope, CenterLmHead, SoftCap, LinearCrossEntropy,
                 Sum, InitNormal, FillZero, Cast, AdamW, MuonDirection, MuonStep, EmaUpdate, DecodeLinear,
                 RepetitionPenalty, SampleToken, ComputeColumnStats, QuantizeInt8, ScaleInputs, Collective,
                 OneBitCompress, OneBitDecompress, QuantizeFp8, UpdateFp8Scales, WithFp8<Norm>, WithFp8<NormBackward>,
                 WithFp8<GemmBiasAct>, WithFp8<GemmBiasActBackward>, WithFp8<GatedActivation>,
                 WithFp8<GatedActivationBackward>, WithFp8<Attention>, WithFp8<AttentionBackward>>;

std::string_view get_name(const Op& op);

/// Returns the operands of `op` that are present and are not in the workspace.
Operands get_operands(Op& op);

/// Returns 0 for an op that has no count_flops() member.
double count_flops(const Op& op);

/// The minimum memory traffic of `op`: each operand counts once, or twice if its access is Access::update.
i64 count_memory_bytes(Op op);

/// Formats the name, dtype and shape of each operand on one line. ">" marks a written operand and "+>" an updated one.
std::string format_operands(Op op);

void run_reference(const Op& op, const BufferTable& memory);
void make_test_inputs(const Op& op, const BufferTable& memory);
void make_test_indices(const Op& op, const BufferTable& memory);

/// Returns the op that must generate inputs of `op` for which random values are invalid, if there is one: the forward
/// op of an attention backward op.
std::optional<Op> find_input_producer(const Op& op);

}  // namespace kiln
