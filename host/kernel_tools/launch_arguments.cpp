#include "kernel_tools/launch_arguments.hpp"

#include <charconv>
#include <regex>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "math/random.h"

namespace kiln {
namespace {

constexpr i64 kMaxElements = i64{1} << 30;

/// Calls `function` with a zero value of the type named `type_name`.
template <class Function>
auto dispatch_type(const std::string& type_name, const Function& function) {
  if (type_name == "f32") return function(float{});
  if (type_name == "f64") return function(double{});
  if (type_name == "bf16") return function(bf16{});
  if (type_name == "i32") return function(i32{});
  if (type_name == "u32") return function(u32{});
  if (type_name == "i64") return function(i64{});
  if (type_name == "u64") return function(u64{});
  if (type_name == "u8") return function(std::uint8_t{});
  throw_invalid_input("unknown type {}; use f32, f64, bf16, i32, u32, i64, u64 or u8", type_name);
}

template <class T>
T parse_value(const std::string& text) {
  if constexpr (std::is_same_v<T, bf16>) {
    return to_bf16(parse_value<float>(text));
  } else {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size())
      throw_invalid_input("\"{}\" is not a valid value for this type", text);
    return value;
  }
}

template <class T>
T convert_value(double value) {
  if constexpr (std::is_same_v<T, bf16>) {
    return to_bf16(static_cast<float>(value));
  } else {
    return std::is_integral_v<T> ? static_cast<T>(static_cast<i64>(value)) : static_cast<T>(value);
  }
}

template <class T>
std::string make_buffer_bytes(i64 element_count, const std::string& initializer) {
  std::vector<T> pattern;
  if (initializer != "iota" && initializer != "random") {
    for (const std::string& value : split_string(initializer, ',')) pattern.push_back(parse_value<T>(value));
    if (std::ssize(pattern) > element_count)
      throw_invalid_input("got {} values, but the element count is {}", pattern.size(), element_count);
  }
  std::vector<T> values(element_count);
  for (i64 i = 0; i < element_count; ++i) {
    const double random_value =
        std::is_integral_v<T> ? static_cast<double>(random_bits(1, i) % 100) : random_normal(1, i);
    values[i] = pattern.empty() ? convert_value<T>(initializer == "iota" ? static_cast<double>(i) : random_value)
                                : pattern[i % pattern.size()];
  }
  return std::string(to_byte_view(std::span(values)));
}

}  // namespace

KernelArgument KernelArgument::parse(const std::string& text) {
  return with_error_context(text, [&] {
    const size_t equals_position = text.find('=');
    const std::string declaration = text.substr(0, std::min<size_t>(equals_position, 64));
    const std::string initializer = equals_position == std::string::npos ? "0" : text.substr(equals_position + 1);
    std::smatch match;
    const bool is_match = std::regex_match(declaration, match, std::regex(R"((host:)?(\w+)(?:\[(\d{1,10})\])?)"));
    const bool is_buffer = is_match && match[3].matched;
    if (!is_match || initializer.empty() ||
        (!is_buffer && (match[1].matched || equals_position == std::string::npos))) {
      throw_invalid_input(
          "write a scalar as i32=5, and a buffer as f32[8], f32[8]=iota, f32[8]=random or host:f32[8]=1,2");
    }
    const i64 element_count = is_buffer ? std::stol(match[3]) : 1;
    if (element_count < 1 || element_count > kMaxElements)
      throw_invalid_input("the element count of a buffer must be from 1 to {}", kMaxElements);
    using Value = cuda::StandaloneArgument;
    const Value::Kind buffer_kind = match[1].matched ? Value::host_buffer : Value::device_buffer;
    return KernelArgument{match[2], {is_buffer ? buffer_kind : Value::scalar, dispatch_type(match[2], [&]<class T>(T) {
                                       return make_buffer_bytes<T>(element_count, initializer);
                                     })}};
  });
}

i64 KernelArgument::get_element_count() const {
  return dispatch_type(type, [&](auto element) { return static_cast<i64>(value.bytes.size() / sizeof element); });
}

std::string KernelArgument::format_element(i64 index) const {
  return dispatch_type(type, [&]<class T>(T) {
    const T element = read_value<T>(value.bytes, index * sizeof(T));
    if constexpr (std::is_same_v<T, bf16>) {
      return fmt::format("{}", to_float(element));
    } else {
      return fmt::format("{}", element);
    }
  });
}

std::array<unsigned, 3> parse_dimensions(const std::string& text) {
  if (text.size() > 32 || !std::regex_match(text, std::regex(R"([1-9]\d{0,8}(,[1-9]\d{0,8}){0,2})"))) {
    throw_invalid_input("invalid dimensions {}; use up to three positive integers, such as 256 or 16,16", text);
  }
  std::array<unsigned, 3> dimensions{1, 1, 1};
  const std::vector<std::string> fields = split_string(text, ',');
  std::transform(fields.begin(), fields.end(), dimensions.begin(), parse_value<unsigned>);
  return dimensions;
}

}  // namespace kiln
