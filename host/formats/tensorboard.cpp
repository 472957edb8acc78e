// An event file is a sequence of TFRecords, each containing one Event protocol buffer. The required fields are encoded
// manually, using the field numbers in TensorBoard's event.proto and summary.proto.
#include "formats/tensorboard.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <chrono>

namespace kiln {
namespace {

enum WireType { varint_wire = 0, double_wire = 1, bytes_wire = 2, float_wire = 5 };
enum EventField { wall_time_field = 1, step_field = 2, file_version_field = 3, summary_field = 5 };
enum SummaryField { value_field = 1 };
enum ValueField { tag_field = 1, simple_value_field = 2 };

template <class T>
std::string encode_fixed(T value) {
  return std::string(to_byte_view(std::span(&value, 1)));
}

std::string encode_varint(u64 value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string encode_field(int field_number, WireType type, const std::string& bytes) {
  return encode_varint(field_number << 3 | type) + (type == bytes_wire ? encode_varint(bytes.size()) : "") + bytes;
}

/// Computes CRC-32C with the TFRecord mask applied.
u32 compute_masked_crc32c(std::string_view bytes) {
  u32 crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

double get_unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

EventFile::EventFile(const fs::path& directory, double elapsed_seconds)
    : start_time_(get_unix_time() - elapsed_seconds),
      file_(directory / fmt::format("events.out.tfevents.{:.0f}.kiln.{}", get_unix_time(), getpid())) {
  write_record(encode_field(wall_time_field, double_wire, encode_fixed(start_time_)) +
               encode_field(file_version_field, bytes_wire, "brain.Event:2"));
}

void EventFile::write(const StepMetrics& metrics) {
  std::string summary;
  const auto add_scalar = [&](const char* tag, double value) {
    summary += encode_field(value_field, bytes_wire,
                            encode_field(tag_field, bytes_wire, tag) +
                                encode_field(simple_value_field, float_wire, encode_fixed(static_cast<float>(value))));
  };
  add_scalar("loss/train", metrics.loss);
  if (metrics.validation_loss) add_scalar("loss/validation", *metrics.validation_loss);
  add_scalar("lr", metrics.learning_rate);
  add_scalar("grad_norm", metrics.gradient_norm);
  add_scalar("batch", static_cast<double>(metrics.batch_size));
  add_scalar("tokens_per_s", metrics.tokens_per_second);
  write_record(encode_field(wall_time_field, double_wire, encode_fixed(start_time_ + metrics.elapsed_seconds)) +
               encode_field(step_field, varint_wire, encode_varint(metrics.step)) +
               encode_field(summary_field, bytes_wire, summary));
}

void EventFile::write_record(const std::string& event) {
  const std::string length = encode_fixed<u64>(event.size());
  file_.write(length + encode_fixed(compute_masked_crc32c(length)) + event +
              encode_fixed(compute_masked_crc32c(event)));
}

}  // namespace kiln
