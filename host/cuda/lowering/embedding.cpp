#include "abi/embedding.h"

#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {

void lower_embedding(const Embedding& op, Lowering& builder) {
  builder.add_kernel("embedding/embedding_forward.cu", op.out.dtype,
                     {{"ROW_COUNT", op.out.row_count},
                      {"COLUMN_COUNT", op.out.column_count},
                      {"SEQ_LEN", op.seq_len},
                      {"HAS_DROPOUT", op.dropout ? 1 : 0}},
                     EmbeddingArgs{.tokens = builder.get_pointer(op.tokens),
                                   .positions = builder.get_pointer(op.positions),
                                   .token_embedding = builder.get_pointer(op.token_embedding),
                                   .position_embedding = builder.get_pointer(op.position_embedding),
                                   .out = builder.get_pointer(op.out),
                                   .dropout = builder.make_dropout_params(op.dropout)});
}

void lower_embedding_backward(const EmbeddingBackward& op, Lowering& builder) {
  const Tensor& d_out = op.d_out;
  const i64 chunk_size = d_out.row_count > 4096 ? 16 : 4;
  const std::vector<Constant> constants = {{"ROW_COUNT", d_out.row_count},
                                           {"COLUMN_COUNT", d_out.column_count},
                                           {"SEQ_LEN", op.seq_len},
                                           {"CHUNK_SIZE", chunk_size},
                                           {"HAS_DROPOUT", op.dropout ? 1 : 0}};
  const EmbeddingBackwardArgs args{
      .tokens = builder.get_pointer(op.tokens),
      .sorted_token_indices = builder.get_pointer(op.sorted_token_indices),
      .d_out = builder.get_pointer(d_out),
      .d_token_embedding = builder.get_pointer(op.d_token_embedding),
      .d_position_embedding = builder.get_pointer(op.d_position_embedding),
      .carries = builder.allocate_float_workspace(ceil_div(d_out.row_count, chunk_size) * d_out.column_count),
      .dropout = builder.make_dropout_params(op.dropout),
      .accumulate_positions = op.accumulate_positions};
  if (op.d_position_embedding)
    builder.add_kernel("embedding/embedding_backward_positions.cu", d_out.dtype, constants, args);
  builder.add_kernel("embedding/embedding_backward_tokens.cu", d_out.dtype, constants, args);
  builder.add_kernel("embedding/embedding_backward_carries.cu", d_out.dtype, constants, args);
}

}  // namespace kiln::cuda
