#include "cpu/backend.hpp"

#include <cblas.h>
#include <omp.h>

#include <cstring>
#include <fstream>
#include <optional>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/os/memory.hpp"
#include "base/text.hpp"
#include "cpu/parallel.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {
namespace {

template <class T>
concept HasSimdVariant = requires(const T& op, const BufferTable& memory) {
  run_simd(op, memory);
};

/// Reads the integer after the token `key` in a /proc or /sys file, or the first token if `key` is empty.
std::optional<i64> read_system_value(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && word != key && file >> word;) {
  }
  i64 number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(CollectiveTransport* transport) : transport_(transport) {
#ifdef __x86_64__
    // Enable flush-to-zero. Otherwise small gradients and optimizer moments become subnormal, which is very slow on
    // many CPUs.
#pragma omp parallel
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#endif
  }

  [[nodiscard]] std::string get_name() const override { return std::string(kDeviceName); }
  [[nodiscard]] VariantRegistry get_variant_registry() const override { return query_variant_support; }

  [[nodiscard]] i64 get_free_bytes() const override {
    const i64 available_bytes = read_system_value("/proc/meminfo", "MemAvailable:").value_or(i64{1} << 40) * 1024;
    const auto cgroup_limit_bytes = read_system_value("/sys/fs/cgroup/memory.max");
    return cgroup_limit_bytes
               ? std::min(available_bytes,
                          *cgroup_limit_bytes - read_system_value("/sys/fs/cgroup/memory.stat", "anon").value_or(0))
               : available_bytes;
  }

  std::shared_ptr<std::byte> allocate(i64 byte_count) override { return allocate_pages(byte_count); }
  std::shared_ptr<std::byte> allocate_host(i64 byte_count) override { return allocate_pages(byte_count); }
  void fill(std::byte* destination, unsigned char value, i64 byte_count) override {
    cpu::fill_bytes(destination, value, byte_count);
  }
  void upload(std::byte* destination, std::span<const std::byte> source) override { copy_bytes(source, destination); }

  Runnable download(std::span<std::byte> destination, const std::byte* source) override {
    copy_bytes({source, destination.size()}, destination.data());
    return [] {};
  }

  std::vector<Runnable> bind_ops(const std::vector<std::vector<SelectedVariant>>& op_lists,
                                 const BufferTable& memory) override {
    std::vector<Runnable> runnables;
    const BufferTable base_memory{memory.buffers, memory.workspace, transport_};
    for (const auto& op_list : op_lists) {
      std::vector<std::pair<Op, SelectedVariant>> ops;
      ops.reserve(op_list.size());
      for (const SelectedVariant& selected : op_list) ops.emplace_back(selected.node->op, selected);
      runnables.emplace_back(
          [ops = std::move(ops), op_memory = base_memory, workspace_base = memory.workspace]() mutable {
            for (const auto& [op, selected] : ops) {
              op_memory.workspace = workspace_base + selected.workspace_offset;
              (selected.variant == kReferenceVariant ? run_reference : run_default_variant)(op, op_memory);
            }
          });
    }
    return runnables;
  }

  Runnable capture_graph(Runnable runnable) override { return runnable; }

  std::vector<double> measure_seconds(std::span<const Runnable> runnables) override {
    std::vector<double> seconds;
    Stopwatch stopwatch;
    for (const Runnable& runnable : runnables) {
      runnable();
      seconds.push_back(stopwatch.restart());
    }
    return seconds;
  }

  void synchronize() override {}

 private:
  CollectiveTransport* transport_;
};

}  // namespace

std::vector<VariantSupport> query_variant_support(const Op& op) {
  if (std::holds_alternative<Cast>(op) || std::holds_alternative<Collective>(op)) return {{kReferenceVariant}};
  Op op_copy = op;
  std::string unsupported_reason;
  for (const Operand& operand : get_operands(op_copy)) {
    if (operand.tensor->dtype == DType::bf16)
      unsupported_reason = "requires fp32; the CPU backend does not support bf16";
  }
  if (std::visit([]<class T>(const T&) { return HasSimdVariant<T>; }, op)) {
    const auto* const loss = std::get_if<LinearCrossEntropy>(&op);
    return {{kSimdVariant, unsupported_reason, loss != nullptr ? loss->get_logits().get_size_bytes() : 0},
            {kReferenceVariant, unsupported_reason}};
  }
  return {{kReferenceVariant, unsupported_reason}};
}

void run_default_variant(const Op& op, const BufferTable& memory) {
  std::visit(
      [&]<class T>(const T& typed_op) {
        if constexpr (HasSimdVariant<T>) {
          run_simd(typed_op, memory);
        } else {
          typed_op.run_reference(memory);
        }
      },
      op);
}

void fill_bytes(std::byte* destination, unsigned char value, i64 byte_count) {
  parallel_for_blocks(byte_count, i64{1} << 21,
                      [=](i64, i64 begin, i64 end) { std::memset(destination + begin, value, end - begin); });
}

std::string format_cpu_info() {
  return fmt::format("{}, {}, OpenBLAS kernels for {}", pluralize(omp_get_max_threads(), "thread"), get_simd_isa_name(),
                     openblas_get_corename());
}

std::unique_ptr<Backend> make_backend(CollectiveTransport* transport) {
  return std::make_unique<CpuBackend>(transport);
}

}  // namespace kiln::cpu
