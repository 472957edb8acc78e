#include "kernel_tools/op_test_case.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/fp8.hpp"
#include "base/os/memory.hpp"
#include "base/statistics.hpp"
#include "cpu/backend.hpp"

namespace kiln {
namespace {

constexpr i64 kMinParallelElements = i64{1} << 18;

/// Tolerances for both max |error| / max |expected| and the relative L2 error.
constexpr double kFp32Tolerance = 2e-5;
constexpr double kBf16Tolerance = 1.5e-2;

/// Values within the bf16 tolerance may round to adjacent FP8 values, which differ by up to 25%.
constexpr double kFp8MaxRelativeSpacing = 0.25;
constexpr double kFp8Tolerance = 5e-2;

/// Large hyperparameters and active gradient clipping, so that every term of the optimizer update affects the result.
constexpr StepState kTestStepState{.seed = 7,
                                   .step = 3,
                                   .first_sequence_index = 5,
                                   .inv_target_count = 0.25F,
                                   .learning_rate = 0.5F,
                                   .beta1 = 0.8F,
                                   .beta2 = 0.7F,
                                   .epsilon = 0.1F,
                                   .weight_decay = 0.3F,
                                   .bias_correction1 = 0.6F,
                                   .bias_correction2 = 0.4F,
                                   .max_grad_norm = 1,
                                   .muon_learning_rate = 0.7F,
                                   .muon_momentum = 0.6F};

/// Approximates a standard normal sample by the sum of four 16-bit uniform values, which is several times cheaper.
float approximate_normal(u64 bits) {
  const u64 pair_sums = (bits & 0x0000ffff0000ffffUL) + ((bits >> 16) & 0x0000ffff0000ffffUL);
  return static_cast<float>(static_cast<i32>(pair_sums + (pair_sums >> 32)) - 2 * 0xffff) / 37837;
}

void fill_random(const Tensor& tensor, const BufferTable& buffer_table) {
  const u64 key = random_bits(0, tensor.offset);
  if (tensor.dtype == DType::bytes) {
    *buffer_table.get_pointer<StepState>(tensor) = kTestStepState;
  } else if (tensor.dtype == DType::i32) {
    for (i64 i = 0; i < tensor.size(); ++i)
      buffer_table.get_pointer<i32>(tensor)[i] = static_cast<i32>(random_bits(key, i) >> 33);
  } else if (is_fp8(tensor.dtype)) {
    const Fp8Codec codec(tensor.dtype);
#pragma omp parallel for if (tensor.size() > kMinParallelElements)
    for (i64 i = 0; i < tensor.size(); ++i)
      buffer_table.get_pointer<u8>(tensor)[i] = codec.encode(std::round(2 * approximate_normal(random_bits(key, i))));
  } else if (tensor.dtype == DType::i8) {
    for (i64 i = 0; i < tensor.size(); ++i)
      buffer_table.get_pointer<i8>(tensor)[i] = static_cast<i8>(random_bits(key, i));
  } else {
    float* const values = buffer_table.get_pointer(tensor);
#pragma omp parallel for if (tensor.size() > kMinParallelElements)
    for (i64 i = 0; i < tensor.size(); ++i) values[i] = approximate_normal(random_bits(key, i));
  }
}

/// Allocates `bytes` bytes filled with 0xff, which reads as NaN.
std::shared_ptr<std::byte> allocate_poisoned(i64 bytes) {
  auto buffer = allocate_pages(bytes);
  cpu::fill_bytes(buffer.get(), 0xff, bytes);
  return buffer;
}

/// Returns the larger of the relative L2 error and max |error| / max |expected|. Propagates NaN.
double compute_output_error(const Tensor& tensor, const std::byte* actual, const float* expected) {
  ErrorStatistics statistics;
#pragma omp declare reduction(merge:ErrorStatistics : omp_out.merge(omp_in))
#pragma omp parallel for reduction(merge : statistics) if (tensor.size() > kMinParallelElements)
  for (i64 i = 0; i < tensor.size(); ++i) {
    const auto decode_fp8 = [&](const void* bytes) {
      return Fp8Codec(tensor.dtype).decode(static_cast<const u8*>(bytes)[i]);
    };
    const double expected_value = is_fp8(tensor.dtype) ? decode_fp8(expected) : expected[i];
    const double actual_value = is_fp8(tensor.dtype)          ? decode_fp8(actual)
                                : tensor.dtype == DType::bf16 ? to_float(reinterpret_cast<const bf16*>(actual)[i])
                                                              : reinterpret_cast<const float*>(actual)[i];
    statistics.add_value(actual_value, expected_value);
  }
  if (statistics.error_square_sum == 0) return 0;
  const double max_error_weight = is_fp8(tensor.dtype) ? kFp8Tolerance / kFp8MaxRelativeSpacing : 1;
  return std::max(statistics.get_relative_error(),
                  max_error_weight * statistics.max_abs_error / statistics.max_abs_expected);
}

}  // namespace

GuardedLayout::GuardedLayout(Op original_op, bool upcast_to_fp32) : op(std::move(original_op)) {
  for (const Operand& operand : get_operands(op)) {
    Tensor& tensor = *operand.tensor;
    if (upcast_to_fp32 && tensor.dtype == DType::bf16) tensor.dtype = DType::f32;
    tensor.buffer_index = 0;
    tensor.offset = total_bytes;
    total_bytes = round_up(total_bytes + tensor.get_size_bytes(), kAlignment) + kGuardBytes;
  }
}

void upload_test_indices(const GuardedLayout& layout, Backend& backend, std::byte* buffer) {
  const auto host_buffer = allocate_pages(layout.total_bytes);  // only the touched pages are committed
  const BufferTable buffer_table{{host_buffer.get()}};
  Op op = layout.op;
  Operands integer_operands = get_operands(op);
  std::erase_if(integer_operands, [](const Operand& operand) {
    return operand.tensor->dtype == DType::f32 || operand.tensor->dtype == DType::bf16 || is_fp8(operand.tensor->dtype);
  });
  for (const Operand& operand : integer_operands) fill_random(*operand.tensor, buffer_table);
  make_test_indices(op, buffer_table);
  for (const Operand& operand : integer_operands) {
    const Tensor& tensor = *operand.tensor;
    backend.upload(buffer + tensor.offset,
                   std::span(buffer_table.get_pointer<std::byte>(tensor), tensor.get_size_bytes()));
  }
}

OpTestCase::OpTestCase(const Op& op, ReferenceFunction reference)
    : layout_(op, false),
      reference_layout_(op, true),
      initial_buffer_(allocate_poisoned(layout_.total_bytes)),
      reference_buffer_(allocate_poisoned(reference_layout_.total_bytes)) {
  const auto workspace = allocate_pages(cpu::query_variant_support(reference_layout_.op).front().workspace_bytes + 1);
  const BufferTable buffer_table{{reference_buffer_.get()}, workspace.get()};
  for (const Operand& operand : get_operands(reference_layout_.op)) {
    if (operand.access != Access::write) fill_random(*operand.tensor, buffer_table);
  }
  make_test_indices(reference_layout_.op, buffer_table);
  make_test_inputs(reference_layout_.op, buffer_table);
  synchronize_inputs();
  if (const auto producer = find_input_producer(reference_layout_.op)) {
    reference(*producer, buffer_table);
    synchronize_inputs();
  }
  reference(reference_layout_.op, buffer_table);
}

/// Copies the fp32 reference inputs to `initial_buffer_`. Inputs that are bf16 there are also rounded in the reference
/// buffer, so that both computations start from identical values.
void OpTestCase::synchronize_inputs() {
  const Operands operands = get_operands(layout_.op);
  const Operands reference_operands = get_operands(reference_layout_.op);
  for (size_t operand_index = 0; operand_index < operands.size(); ++operand_index) {
    if (operands[operand_index].access == Access::write) continue;
    const Tensor& tensor = *operands[operand_index].tensor;
    float* const values = BufferTable{{reference_buffer_.get()}}.get_pointer(*reference_operands[operand_index].tensor);
    bf16* const destination = BufferTable{{initial_buffer_.get()}}.get_pointer<bf16>(tensor);
    if (tensor.dtype != DType::bf16) {
      std::memcpy(destination, values, tensor.get_size_bytes());
      continue;
    }
#pragma omp parallel for if (tensor.size() > kMinParallelElements)
    for (i64 i = 0; i < tensor.size(); ++i) values[i] = to_float(destination[i] = to_bf16(values[i]));
  }
}

OpTestCase::ComparisonResult OpTestCase::compare_outputs(std::span<const std::byte> result_buffer) const {
  Op op = layout_.op;
  Op reference_op = reference_layout_.op;
  const Operands operands = get_operands(op);
  const Operands reference_operands = get_operands(reference_op);
  // An fp32 output gets the bf16 tolerance if the op both reads and writes bf16, as it may have bf16 intermediates.
  // So does an op with any FP8 operand, because tensor cores accumulate FP8 GEMMs with little more precision.
  const auto has_bf16 = [&](bool is_output) {
    return std::any_of(operands.begin(), operands.end(), [&](const Operand& operand) {
      if (is_fp8(operand.tensor->dtype)) return true;
      return operand.tensor->dtype == DType::bf16 && operand.access != (is_output ? Access::read : Access::write);
    });
  };
  const auto is_unchanged = [&](i64 begin, i64 end) {
    return are_bytes_equal(&result_buffer[begin], initial_buffer_.get() + begin, end - begin);
  };

  ComparisonResult result;
  i64 checked_end = 0;
  for (size_t operand_index = 0; operand_index < operands.size(); ++operand_index) {
    const auto& [name, tensor, access] = operands[operand_index];
    const i64 end = tensor->offset + tensor->get_size_bytes();
    const i64 guard_end = end + GuardedLayout::kGuardBytes / 2;
    if (!is_unchanged(checked_end, tensor->offset)) return {0, fmt::format("wrote before the start of {}", name)};
    checked_end = operand_index + 1 < operands.size() ? guard_end : layout_.total_bytes;
    if (!is_unchanged(end, checked_end)) return {0, fmt::format("wrote past the end of {}", name)};
    if (access == Access::read) {
      if (!is_unchanged(tensor->offset, end)) return {0, fmt::format("modified its input {}", name)};
      continue;
    }
    if (tensor->dtype == DType::i32 || tensor->dtype == DType::i8) {
      if (are_bytes_equal(&result_buffer[tensor->offset],
                          reference_buffer_.get() + reference_operands[operand_index].tensor->offset,
                          tensor->get_size_bytes()))
        continue;
      return {0, fmt::format("{} is not bitwise identical to the reference", name)};
    }
    const double tolerance = is_fp8(tensor->dtype)                                                 ? kFp8Tolerance
                             : tensor->dtype == DType::bf16 || (has_bf16(false) && has_bf16(true)) ? kBf16Tolerance
                                                                                                   : kFp32Tolerance;
    const double error = compute_output_error(
        *tensor, &result_buffer[tensor->offset],
        BufferTable{{reference_buffer_.get()}}.get_pointer(*reference_operands[operand_index].tensor));
    if (std::isnan(error)) return {0, fmt::format("{} contains NaN or was not fully written", name)};
    if (error > tolerance)
      return {error / tolerance,
              fmt::format("{} has relative error {:.2g}, above the tolerance {:.2g}", name, error, tolerance)};
    result.error_ratio = std::max(result.error_ratio, error / tolerance);
  }
  return result;
}

bool are_bytes_equal(const std::byte* a, const std::byte* b, i64 byte_count) {
  constexpr i64 kBlockBytes = i64{1} << 20;
  bool is_equal = true;
#pragma omp parallel for reduction(&& : is_equal) if (byte_count > kBlockBytes)
  for (i64 offset = 0; offset < byte_count; offset += kBlockBytes)
    is_equal = is_equal && std::memcmp(a + offset, b + offset, std::min(kBlockBytes, byte_count - offset)) == 0;
  return is_equal;
}

}  // namespace kiln
