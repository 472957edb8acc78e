#include "abi/attention.h"

#include <fmt/format.h>

#include <bit>

#include "abi/rope.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

std::vector<Constant> make_elementwise_constants(const QkNormRope& op) {
  std::vector<Constant> constants = make_qk_norm_rope_constants(op.params, op.get_head_dim());
  constants.insert(constants.end(), {{"ROW_COUNT", op.qkv.row_count},
                                     {"SEQ_LEN", op.seq_len},
                                     {"NUM_HEADS", op.num_heads},
                                     {"HEAD_DIM", op.get_head_dim()}});
  return constants;
}

void launch_attention_forward(const char* source, const Attention& op, Lowering& builder) {
  builder.add_kernel(source, op.qkv.dtype, make_attention_constants(op),
                     AttentionArgs{.qkv = builder.get_pointer(op.qkv),
                                   .out = builder.get_pointer(op.out),
                                   .lse = builder.get_pointer(op.lse),
                                   .bounds = builder.get_pointer(op.bounds),
                                   .dropout = builder.make_dropout_params(op.dropout),
                                   .scale = op.scale});
}

void launch_attention_backward(std::initializer_list<const char*> sources, const AttentionBackward& op,
                               Lowering& builder) {
  const Attention& attention = op.forward;
  const AttentionBackwardArgs args{.qkv = builder.get_pointer(attention.qkv),
                                   .out = builder.get_pointer(attention.out),
                                   .lse = builder.get_pointer(attention.lse),
                                   .bounds = builder.get_pointer(attention.bounds),
                                   .inv_rms = builder.get_pointer(op.qk_norm_rope.inv_rms),
                                   .d_out = builder.get_pointer(op.d_out),
                                   .d_qkv = builder.get_pointer(op.d_qkv),
                                   .delta = builder.allocate_float_workspace(attention.lse.size()),
                                   .dropout = builder.make_dropout_params(attention.dropout),
                                   .scale = attention.scale};
  for (const char* source : sources)
    builder.add_kernel(source, attention.qkv.dtype, make_attention_constants(attention), args);
  if (op.qk_norm_rope) {
    const QkNormRope qk_norm_rope{.qkv = attention.qkv,
                                  .params = op.qk_norm_rope,
                                  .num_heads = attention.num_heads,
                                  .seq_len = attention.get_seq_len()};
    builder.add_kernel("rope/qk_norm_rope_backward.cu", attention.qkv.dtype, make_elementwise_constants(qk_norm_rope),
                       QkNormRopeBackwardArgs{args});
  }
  lower_bias_gradient(op.d_qkv, op.d_bias, op.accumulate_bias, builder);
}

}  // namespace

void lower_attention_bounds(const ComputeAttentionBounds& op, Lowering& builder) {
  builder.add_kernel("attention/attention_bounds.cu", DType::f32,
                     {{"ROW_COUNT", op.bounds.row_count}, {"SEQ_LEN", op.tokens.column_count}},
                     AttentionBoundsArgs{.tokens = builder.get_pointer(op.tokens),
                                         .positions = builder.get_pointer(op.positions),
                                         .bounds = builder.get_pointer(op.bounds),
                                         .window_size = static_cast<i32>(op.window_size),
                                         .document_separator = op.document_separator});
}

std::vector<Constant> make_qk_norm_rope_constants(const QkNormRopeParams& params, i64 head_dim) {
  return {{"HAS_QK_NORM", params.inv_rms ? 1 : 0},
          {"ROPE_FREQUENCY_RATIO_BITS",
           params.rope_theta > 0 ? std::bit_cast<i64>(params.get_frequency_ratio(head_dim)) : 0}};
}

void lower_qk_norm_rope(const QkNormRope& op, Lowering& builder) {
  builder.add_kernel("rope/qk_norm_rope_forward.cu", op.qkv.dtype, make_elementwise_constants(op),
                     QkNormRopeArgs{.qkv = builder.get_pointer(op.qkv),
                                    .positions = builder.get_pointer(op.positions),
                                    .inv_rms = builder.get_pointer(op.params.inv_rms),
                                    .epsilon = op.epsilon});
}

std::vector<Constant> make_attention_constants(const Attention& op, std::vector<Constant> constants) {
  constants.insert(constants.end(), {{"BATCH_SIZE", op.get_batch_size()},
                                     {"SEQ_LEN", op.get_seq_len()},
                                     {"NUM_HEADS", op.num_heads},
                                     {"HEAD_DIM", op.get_head_dim()},
                                     {"HAS_DROPOUT", op.dropout ? 1 : 0},
                                     {"HAS_ATTENTION_BOUNDS", op.bounds ? 1 : 0}});
  return constants;
}

std::string check_flash_attention_support(const Attention& op, const Target& target) {
  if (target.sm < 80) return "requires sm_80 or later";
  if (op.get_head_dim() % 16 != 0 || op.get_head_dim() > 128) {
    return fmt::format("requires head_dim <= 128 and a multiple of 16; got {}", op.get_head_dim());
  }
  return {};
}

std::string check_flash_attention_backward_support(const AttentionBackward& op, const Target& target) {
  return check_flash_attention_support(op.forward, target);
}

void lower_flash_attention(const Attention& op, Lowering& builder) {
  launch_attention_forward("attention/sm80_attention_forward.cu", op, builder);
}

void lower_flash_attention_backward(const AttentionBackward& op, Lowering& builder) {
  launch_attention_backward({"attention/sm80_attention_backward_dq.cu", "attention/sm80_attention_backward_dkdv.cu"},
                            op, builder);
}

void lower_simt_attention(const Attention& op, Lowering& builder) {
  launch_attention_forward("attention/simt_attention_forward.cu", op, builder);
}

void lower_simt_attention_backward(const AttentionBackward& op, Lowering& builder) {
  launch_attention_backward({"attention/simt_attention_backward_dq.cu", "attention/simt_attention_backward_dkdv.cu"},
                            op, builder);
}

}  // namespace kiln::cuda
