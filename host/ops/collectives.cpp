#include "ops/collectives.hpp"

#include <algorithm>
#include <cstring>

#include "base/os/files.hpp"
#include "math/one_bit.h"
#include "ops/collective_transport.hpp"

namespace kiln {
namespace {

/// Computes the elementwise sum of all ranks' buffers in rank order, or their maximum if `use_max`.
std::string reduce_buffers(const std::vector<std::string>& rank_buffers, DType dtype, bool use_max) {
  std::string result = rank_buffers.front();
  const size_t element_bytes = get_element_bytes(dtype);
  for (size_t offset = 0; offset < result.size(); offset += element_bytes) {
    const auto read_element = [&](const std::string& bytes) {
      return dtype == DType::bf16 ? to_float(read_value<bf16>(bytes, offset)) : read_value<float>(bytes, offset);
    };
    float total = read_element(result);
    for (const std::string& other : std::span(rank_buffers).subspan(1)) {
      total = use_max ? std::max(total, read_element(other)) : total + read_element(other);
    }
    const bf16 total_bf16 = to_bf16(total);
    std::memcpy(&result[offset], dtype == DType::bf16 ? static_cast<const void*>(&total_bf16) : &total, element_bytes);
  }
  return result;
}

/// Computes each rank's output of `op` from the input buffers of all ranks.
std::vector<std::string> compute_rank_results(const Collective& op, const std::vector<std::string>& rank_buffers) {
  const auto copy_shard = [&](const std::string& bytes, size_t rank) {
    const Tensor tensor = op.get_shard({0, 0, op.values.dtype}, static_cast<i64>(rank));
    return bytes.substr(tensor.offset, tensor.get_size_bytes());
  };
  std::vector<std::string> results(rank_buffers.size());
  const bool is_reduction = op.kind != Collective::all_to_all;
  const std::string sum =
      is_reduction ? reduce_buffers(rank_buffers, op.values.dtype, op.kind == Collective::all_reduce_max) : "";
  for (size_t rank = 0; rank < rank_buffers.size(); ++rank) {
    if (is_reduction) {
      results[rank] = op.kind == Collective::reduce_scatter ? copy_shard(sum, rank) : sum;
    } else {
      for (const std::string& rank_buffer : rank_buffers) results[rank] += copy_shard(rank_buffer, rank);
    }
  }
  return results;
}

}  // namespace

Tensor Collective::get_shard(const Tensor& tensor, i64 rank) const {
  return {tensor.buffer_index, tensor.offset + shard_offsets[rank] * get_element_bytes(tensor.dtype), tensor.dtype, 1,
          shard_offsets[rank + 1] - shard_offsets[rank]};
}

Operands Collective::get_operands() {
  constexpr std::string_view kNames[] = {"all_reduce_sum", "all_reduce_max", "reduce_scatter", "all_gather",
                                         "all_to_all"};
  return {{kNames[kind], &values, recv_buffer ? Access::read : Access::update},
          {"recv_buffer", &recv_buffer, Access::write}};
}

void Collective::run_reference(const BufferTable& memory) const {
  CollectiveTransport& transport = *memory.transport;
  const auto view_bytes = [&](const Tensor& tensor) {
    return std::string_view(memory.get_pointer<char>(tensor), tensor.get_size_bytes());
  };
  const auto write_bytes = [&](const Tensor& tensor, const std::string& source) {
    source.copy(memory.get_pointer<char>(tensor), tensor.get_size_bytes());
  };
  if (kind == all_gather)
    return write_bytes(values, transport.all_gather_bytes(view_bytes(get_shard(values, transport.get_rank()))));
  const std::vector<std::string> rank_buffers = transport.gather(view_bytes(values));
  const std::vector<std::string> results =
      transport.is_root() ? compute_rank_results(*this, rank_buffers) : rank_buffers;
  const Tensor result = kind == reduce_scatter ? get_shard(values, transport.get_rank()) : values;
  write_bytes(recv_buffer ? recv_buffer : result, transport.scatter({results.begin(), results.end()}));
}

i64 Collective::count_bytes_sent(i64 world_size) const {
  return (kind == all_reduce_sum || kind == all_reduce_max ? 2 : 1) * values.get_size_bytes() * (world_size - 1) /
         world_size;
}

Operands OneBitCompress::get_operands() {
  return {{"values", &values, Access::read},
          {"error_feedback", &error_feedback, Access::update},
          {"codes", &codes, Access::write}};
}

void OneBitCompress::run_reference(const BufferTable& memory) const {
#pragma omp parallel for
  for (i64 row = 0; row < values.row_count; ++row) {
    const float* const value_row = memory.get_pointer(values.slice_rows(row, 1));
    float* const error_row = memory.get_pointer(error_feedback.slice_rows(row, 1));
    u32* const code = memory.get_pointer<u32>(codes.slice_rows(row, 1));
    std::fill_n(code, codes.column_count, 0);
    double sums[2] = {};
    i64 high_count = 0;
    for (i64 i = 0; i < values.column_count; ++i) {
      const float value = value_row[i] + error_row[i];
      const u32 is_high = is_high_level(value) ? 1 : 0;
      sums[is_high] += value;
      high_count += is_high;
      code[1 + i / kBitsPerCodeWord] |= is_high << (i % kBitsPerCodeWord);
    }
    const QuantizationLevels levels = QuantizationLevels::from_sums(sums[0], sums[1], high_count, values.column_count);
    code[0] = levels.packed_levels;
    if (!levels.is_finite()) continue;
    for (i64 i = 0; i < values.column_count; ++i) error_row[i] = value_row[i] + error_row[i] - decode_one_bit(code, i);
  }
}

Operands OneBitDecompress::get_operands() {
  return {{"codes", &codes, Access::read}, {"values", &values, Access::write}};
}

void OneBitDecompress::run_reference(const BufferTable& memory) const {
#pragma omp parallel for
  for (i64 row = 0; row < values.row_count; ++row) {
    float* const sums = memory.get_pointer(values.slice_rows(row, 1));
    std::fill_n(sums, values.column_count, 0.0F);
    for (i64 partial_index = 0; partial_index < get_partial_count(); ++partial_index) {
      const u32* const code = memory.get_pointer<u32>(codes.slice_rows(partial_index * values.row_count + row, 1));
      for (i64 i = 0; i < values.column_count; ++i) sums[i] += decode_one_bit(code, i);
    }
  }
}

void OneBitDecompress::make_test_indices(const BufferTable& memory) const {
  for (i64 row = 0; row < codes.row_count; ++row) {
    u32* const code = memory.get_pointer<u32>(codes.slice_rows(row, 1));
    code[0] = (code[0] & 0x00ff00ffU) | 0x3f00bf00U;                       // levels near 1 and -1
    for (i64 i = 1; i < codes.column_count; ++i) code[i] ^= code[i] << 1;  // random test indices have a zero top bit
  }
}

}  // namespace kiln
