#include "passes/gradient_reducer.hpp"

#include <algorithm>
#include <cmath>

#include "math/one_bit.h"

namespace kiln {
namespace {

/// In a smaller block, the two quantization levels would be more than a fifth of the compressed size.
constexpr i64 kMinCompressionBlockSize = 128;

/// Returns a view at offset 0 of `buffer`, growing the buffer to fit. Buckets are sent sequentially and reuse it.
Tensor reserve_buffer_view(Program& program, const Tensor& buffer, i64 row_count, i64 column_count) {
  const Tensor tensor{buffer.buffer_index, 0, buffer.dtype, row_count, column_count};
  program.buffers[buffer.buffer_index].bytes =
      std::max(program.buffers[buffer.buffer_index].bytes, tensor.get_size_bytes());
  return tensor;
}

}  // namespace

GradientReducer::GradientReducer(Program& program, const ParameterRegistry& parameters,
                                 const DataParallelConfig& data_parallel_config, i64 hidden_size)
    : parameters_(parameters), data_parallel_config_(data_parallel_config) {
  if (data_parallel_config.is_sharded()) plan_reduce_scatter(program);
  if (data_parallel_config.uses_compression())
    plan_compressed_all_reduce(program, round_up(std::max(hidden_size, kMinCompressionBlockSize), kBitsPerCodeWord));
}

i64 GradientReducer::count_buckets(i64 element_count) const {
  return ceil_div(element_count * get_element_bytes(DType::f32),
                  std::lround(std::ldexp(data_parallel_config_.bucket_mib, 20)));
}

void GradientReducer::plan_reduce_scatter(Program& program) {
  const bool casts_to_bf16 = data_parallel_config_.reduce_dtype == GradientReduceDType::bf16;
  const Tensor send_buffer =
      casts_to_bf16 ? program.create_tensor("send_buffer", Lifetime::persistent, DType::bf16, 0, 0) : Tensor{};
  const OptimizerSharding sharding(program, parameters_, data_parallel_config_);
  for (const ShardedRange& range : sharding.get_sharded_ranges()) {
    const i64 bucket_size = round_up(ceil_div(range.count, count_buckets(range.count)), kAlignment);
    for (i64 offset = 0; offset < range.count; offset += bucket_size) {
      const ShardedRange bucket_range = range.get_subrange(offset, bucket_size);
      const Tensor gradients = bucket_range.slice_buffer(parameters_.get_groups()[bucket_range.group_index].gradient);
      const Collective reduce_scatter{
          Collective::reduce_scatter,
          casts_to_bf16 ? reserve_buffer_view(program, send_buffer, 1, bucket_range.count) : gradients,
          bucket_range.shard_offsets};
      std::vector<Op>& ops = buckets_.emplace_back(Bucket{gradients, {reduce_scatter}}).ops;
      if (!casts_to_bf16) continue;
      ops.insert(ops.begin(), Cast{gradients, reduce_scatter.values});
      const Tensor local_shard = reduce_scatter.get_shard(gradients, data_parallel_config_.rank);
      if (local_shard.size() > 0)
        ops.emplace_back(
            Cast{reduce_scatter.get_shard(reduce_scatter.values, data_parallel_config_.rank), local_shard});
    }
  }
}

void GradientReducer::plan_compressed_all_reduce(Program& program, i64 block_size) {
  const Tensor send_buffer = program.create_tensor("send_buffer", Lifetime::persistent, DType::i32, 0, 0);
  const Tensor recv_buffer = program.create_tensor("recv_buffer", Lifetime::persistent, DType::i32, 0, 0);
  const Tensor error_feedback = program.create_tensor("residuals", Lifetime::persistent, DType::f32, 0, 0);
  const auto make_compress_op = [&](const Tensor& values, const Tensor& compressed) {
    return OneBitCompress{values, program.append_tensor(error_feedback, DType::f32, values.row_count, block_size),
                          compressed};
  };
  for (const ParameterRegistry::Group& group : parameters_.get_groups()) {
    const i64 element_count = program.view_buffer(group.master).size();
    if (element_count == 0) continue;
    const i64 blocks_per_rank =
        ceil_div(element_count, count_buckets(element_count) * data_parallel_config_.world_size * block_size);
    const i64 blocks_per_bucket = blocks_per_rank * data_parallel_config_.world_size;
    const i64 padded_count = round_up(element_count, blocks_per_bucket * block_size);
    for (const Tensor& buffer : {group.master, group.compute_weight, group.gradient}) {
      if (buffer) program.buffers[buffer.buffer_index].bytes = padded_count * get_element_bytes(buffer.dtype);
    }
    const Tensor send_view = reserve_buffer_view(program, send_buffer, blocks_per_bucket, count_code_words(block_size));
    const Tensor recv_view = reserve_buffer_view(program, recv_buffer, blocks_per_bucket, count_code_words(block_size));
    std::vector<i64> shard_offsets(data_parallel_config_.world_size + 1);
    for (i64 rank = 0; rank <= data_parallel_config_.world_size; ++rank)
      shard_offsets[rank] = rank * blocks_per_rank * send_view.column_count;
    for (i64 first_block = 0; first_block * block_size < padded_count; first_block += blocks_per_bucket) {
      const Tensor bucket_gradients = program.view_buffer(group.gradient)
                                          .reshape_rows(padded_count / block_size)
                                          .slice_rows(first_block, blocks_per_bucket);
      const Tensor local_shard =
          bucket_gradients.slice_rows(data_parallel_config_.rank * blocks_per_rank, blocks_per_rank);
      buckets_.push_back(
          {bucket_gradients,
           {make_compress_op(bucket_gradients, send_view),
            Collective{Collective::all_to_all, send_view, shard_offsets, recv_view},
            OneBitDecompress{recv_view, local_shard},
            make_compress_op(local_shard,
                             send_view.slice_rows(data_parallel_config_.rank * blocks_per_rank, blocks_per_rank)),
            Collective{Collective::all_gather, send_view, shard_offsets},
            OneBitDecompress{send_view, bucket_gradients}}});
    }
  }
  error_feedback_ = program.view_buffer(error_feedback);
}

void GradientReducer::record_reduction(Program& program) const {
  std::vector<OpNode>& nodes = program.graphs.back().nodes;
  for (const Bucket& bucket : buckets_) {
    const auto accesses_bucket = [&](const OpNode& node) {
      return !find_overlapping_operands(node.op, bucket.gradients).empty();
    };
    // Insert after the ops of earlier buckets, which use the same send and receive buffers.
    auto position = std::find_if(std::find_if(nodes.rbegin(), nodes.rend(), accesses_bucket).base(), nodes.end(),
                                 [](const OpNode& node) { return node.phase != Phase::communication; });
    for (const Op& op : bucket.ops)
      position = std::next(nodes.insert(position, {"gradients", op, Phase::communication}));
  }
}

void GradientReducer::record_zero_unwritten_gradients(Program& program, const OpGraph& micro_step) const {
  if (!data_parallel_config_.uses_compression()) return;
  // Per group, the byte offset up to which gradients are written.
  std::array<i64, ParameterRegistry::kGroupCount> written_end_offsets{};
  const auto record_zero_until = [&](size_t group, i64 end_offset) {
    const ParameterRegistry::Group& buffers = parameters_.get_groups()[group];
    const Tensor gap{buffers.gradient.buffer_index, written_end_offsets[group], DType::f32, 1,
                     (end_offset - written_end_offsets[group]) / get_element_bytes(DType::f32)};
    if (gap.size() > 0) program.record_op(buffers.name, FillZero{gap});
  };
  for (const Parameter& parameter : parameters_.get_all()) {
    const Tensor gradient = parameter.view_unpadded(parameter.gradient);
    record_zero_until(parameter.group_index, gradient.offset);
    i64 written_end = gradient.offset;
    for (const OpNode& node : micro_step.nodes) {
      if (node.phase == Phase::communication) continue;
      for (const Tensor& written : find_overlapping_operands(node.op, gradient))
        written_end = std::max(written_end, written.offset + written.get_size_bytes());
    }
    written_end_offsets[parameter.group_index] = std::min(written_end, gradient.offset + gradient.get_size_bytes());
  }
  for (size_t group = 0; group < written_end_offsets.size(); ++group) {
    record_zero_until(group, program.view_buffer(parameters_.get_groups()[group].gradient).get_size_bytes());
  }
}

}  // namespace kiln
