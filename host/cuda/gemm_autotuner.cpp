#include "cuda/gemm_autotuner.hpp"

#include <algorithm>
#include <numeric>

#include "abi/optimizer.h"
#include "abi/reduce.h"
#include "base/error.hpp"
#include "cuda/lowering/variants.hpp"
#include "graph/program.hpp"

namespace kiln::cuda {
namespace {

constexpr int kMaxCandidateCount = 8;
constexpr size_t kBenchmarkRoundCount = 4;

/// A different summation order changes at least about 1 in 20,000 rounded outputs, so comparing this many detects it.
constexpr i64 kMinComparedElements = i64{1} << 20;

bool should_autotune(const Gemm& op) { return op.count_flops() > 2e8 && 16 * op.out.size() >= kMinComparedElements; }

}  // namespace

KernelSpec get_checksum_kernel_spec() { return make_kernel_spec<ChecksumArgs>("reduce/checksum.cu", DType::f32); }

GemmAutotuner::GemmAutotuner(CublasLtHandle handle, Stream stream, DiskCache cache, std::string device_key,
                             KernelLookup find_kernel)
    : handle_(std::move(handle)),
      stream_(std::move(stream)),
      cache_(std::move(cache)),
      device_key_(std::move(device_key)),
      find_kernel_(std::move(find_kernel)) {}

std::string GemmAutotuner::make_cache_key(const Gemm& op) const {
  return fmt::format("algorithm {} {} {} {}", get_cublaslt_info().version, device_key_, kGemmWorkspaceBytes,
                     format_operands(op));
}

bool GemmAutotuner::load_cached(const std::string& key) {
  if (selected_algorithms_.contains(key)) return true;
  const auto entry = cache_.find(key);
  if (entry) selected_algorithms_[key] = read_value<GemmAlgorithm>(*entry, 0);
  return entry.has_value();
}

std::vector<KernelSpec> GemmAutotuner::get_required_kernels(const Gemm& op) {
  if (!should_autotune(op) || load_cached(make_cache_key(op))) return {};
  return {get_init_normal_kernel_spec(op.a.dtype), get_init_normal_kernel_spec(op.b.dtype),
          get_init_normal_kernel_spec(op.out.dtype), get_init_normal_kernel_spec(DType::f32),
          get_checksum_kernel_spec()};
}

GemmAlgorithm GemmAutotuner::select_algorithm(const Gemm& op, const CublasLtGemm& gemm) {
  const std::string key = make_cache_key(op);
  if (load_cached(key)) return selected_algorithms_[key];
  if (!should_autotune(op)) return selected_algorithms_[key] = gemm.get_heuristic_algorithms(1).front();

  const std::vector<GemmAlgorithm> candidates = gemm.get_heuristic_algorithms(kMaxCandidateCount);
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  get_driver().cuMemGetInfo(&free_bytes, &total_bytes);
  if (count_memory_bytes(op) + 8 * kGemmWorkspaceBytes > static_cast<i64>(free_bytes))
    return selected_algorithms_[key] = candidates.front();
  const GemmAlgorithm fastest_algorithm = benchmark_algorithms(op, candidates);
  cache_.store(key, to_byte_view(std::span<const u64>(fastest_algorithm)));
  return selected_algorithms_[key] = fastest_algorithm;
}

GemmAlgorithm GemmAutotuner::benchmark_algorithms(Gemm op, std::vector<GemmAlgorithm> candidates) {
  const Operands operands = op.get_operands();
  std::vector<i64> offsets;
  i64 allocation_bytes = kAlignment + kGemmWorkspaceBytes;  // layout: checksum, workspace, operands
  for (const Operand& operand : operands) {
    offsets.push_back(allocation_bytes);
    allocation_bytes += round_up(operand.tensor->get_size_bytes(), kAlignment);
  }
  const auto allocation = allocate_on_device(allocation_bytes);
  const BufferTable memory{{allocation.get()}};
  for (size_t i = 0; i < operands.size(); ++i) {
    if (Tensor& tensor = *operands[i].tensor)
      tensor = {0, offsets[i], tensor.dtype, tensor.row_count, tensor.column_count};
  }
  const CublasLtGemm gemm(handle_, op, memory, allocation.get() + kAlignment);

  const auto fill_random = [&](const Tensor& tensor, u64 seed) {
    const InitNormalArgs args{memory.get_pointer(tensor), tensor.size(), random_bits(seed, tensor.offset), 0, 1};
    if (tensor) find_kernel_(get_init_normal_kernel_spec(tensor.dtype)).launch(stream_, &args);
  };
  const auto compute_output_checksum = [&](const GemmAlgorithm& algorithm, u64 seed) {
    if (op.accumulate) fill_random(op.out, seed);
    gemm.launch(algorithm, stream_);
    const ChecksumArgs args{memory.get_pointer<u16>(op.out), op.out.get_size_bytes() / 2,
                            reinterpret_cast<unsigned long long*>(allocation.get())};
    stream_.memset_async(args.total, 0, sizeof *args.total);
    find_kernel_(get_checksum_kernel_spec()).launch(stream_, &args);
    u64 checksum = 0;
    stream_.copy_async(&checksum, args.total, sizeof checksum);
    stream_.synchronize();
    return checksum;
  };
  for (i64 seed = 0; seed * op.out.size() < kMinComparedElements; ++seed) {
    for (const Tensor& input : {op.a, op.b, op.bias, op.residual, op.a_scale, op.b_scale}) fill_random(input, seed);
    const u64 expected = compute_output_checksum(candidates.front(), seed);
    const auto has_different_output = [&](const GemmAlgorithm& algorithm) {
      return compute_output_checksum(algorithm, seed) != expected;
    };
    candidates.erase(std::remove_if(candidates.begin() + 1, candidates.end(), has_different_output), candidates.end());
  }

  // Interleave the candidates so that GPU clock drift affects all of them equally. The first round is a warmup.
  std::vector<Stream::Task> launches;
  for (size_t i = 0; i < kBenchmarkRoundCount * candidates.size(); ++i) {
    launches.emplace_back([&, i] { gemm.launch(candidates[i % candidates.size()], stream_); });
  }
  const std::vector<double> seconds = stream_.time_tasks(launches);
  std::vector<double> total_seconds(candidates.size());
  for (size_t i = candidates.size(); i < seconds.size(); ++i) total_seconds[i % candidates.size()] += seconds[i];
  return candidates[std::min_element(total_seconds.begin(), total_seconds.end()) - total_seconds.begin()];
}

}  // namespace kiln::cuda
