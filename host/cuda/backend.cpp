#include "cuda/backend.hpp"

#include <algorithm>
#include <future>
#include <set>
#include <utility>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "cuda/gemm_autotuner.hpp"
#include "cuda/jit/nvrtc.hpp"
#include "cuda/libraries/nccl.hpp"
#include "cuda/lowering/registry.hpp"
#include "cuda/timeline.hpp"
#include "cuda/transfers.hpp"

namespace kiln::cuda {
namespace {

/// Device memory reserved for what is loaded after the plan's allocation: modules, CUDA graphs and cuBLASLt kernels.
constexpr i64 kReservedBytes = i64{384} << 20;

DeviceInfo select_device(std::optional<int> requested_index, std::optional<int> local_rank) {
  const std::vector<DeviceInfo> devices = list_devices();
  if (local_rank && !requested_index) return devices[*local_rank % devices.size()];
  if (requested_index && *requested_index >= std::ssize(devices)) {
    throw_invalid_input("device cuda:{} does not exist; the last GPU is cuda:{}", *requested_index, devices.size() - 1);
  }
  if (requested_index || devices.size() == 1) return devices[requested_index.value_or(0)];
  std::vector<i64> free_bytes;
  for (const DeviceInfo& device : devices) {
    try {
      free_bytes.push_back(Context(device.index).get_free_bytes());
    } catch (const Error&) {
      free_bytes.push_back(-1);  // out of memory, or in exclusive use by another process
    }
  }
  return devices[std::max_element(free_bytes.begin(), free_bytes.end()) - free_bytes.begin()];
}

Target get_target(const DeviceInfo& device) {
  const NvrtcInfo& nvrtc = get_nvrtc_info();
  return {with_error_context(device.name, [&] { return select_architecture(device.sm, nvrtc); }), device.sm_count};
}

/// An op lowered to calls, with the workspace address that the calls use.
struct LoweredOp {
  const OpNode* node;
  std::byte* workspace;
  Lowering lowering;

  [[nodiscard]] MemoryAccessSet get_access_set(const BufferTable& memory, bool on_side_stream) const {
    const auto get_byte_range = [&](const Tensor& tensor) {
      return std::span(memory.get_pointer<std::byte>(tensor), tensor.get_size_bytes());
    };
    const std::span workspace_range(workspace, lowering.get_workspace_bytes());
    MemoryAccessSet access_set{{workspace_range}, {workspace_range}};
    Op op = node->op;
    for (const Operand& operand : get_operands(op)) {
      access_set.accessed.emplace_back(get_byte_range(*operand.tensor));
      if (!on_side_stream && operand.access != Access::read)
        access_set.written.emplace_back(get_byte_range(*operand.tensor));
    }
    if (!on_side_stream) return access_set;
    for (const Tensor& output : lowering.get_side_stream_range()->outputs) {
      if (output) access_set.written.emplace_back(get_byte_range(output));
    }
    return access_set;
  }
};

/// Whether two consecutive ops are collectives with the same label, which are launched as one NCCL group.
bool can_group_collectives(const OpNode& previous, const OpNode& next) {
  return std::holds_alternative<Collective>(previous.op) && std::holds_alternative<Collective>(next.op) &&
         previous.label == next.label;
}

/// Replaces `previous` with a call that launches both `previous` and `next` in one NCCL group.
void merge_into_nccl_group(BoundCall& previous, const BoundCall& next) {
  previous.launch = [launch_previous = std::move(previous.launch), launch_next = next.launch](const Stream& stream) {
    run_in_nccl_group([&] {
      launch_previous(stream);
      launch_next(stream);
    });
  };
  MemoryAccessSet& merged = previous.access_set;
  merged.accessed.insert(merged.accessed.end(), next.access_set.accessed.begin(), next.access_set.accessed.end());
  merged.written.insert(merged.written.end(), next.access_set.written.begin(), next.access_set.written.end());
}

class GpuBackend final : public CudaBackend {
 public:
  GpuBackend(const DeviceInfo& device, BackendSettings settings)
      : device_(device),
        use_cuda_graphs_(settings.use_cuda_graphs),
        quiet_(settings.quiet),
        context_(device.index),
        compiler_{
            .target = get_target(device), .sources = std::move(settings.sources), .line_info = settings.line_info},
        transfers_(stream_),
        cublaslt_(make_cublaslt_handle()),
        autotuner_(cublaslt_, stream_, compiler_.cache, fmt::format("{} {}", device.name, device.sm_count),
                   [this](const KernelSpec& spec) -> const Kernel& { return kernels_.at(spec); }) {}

  [[nodiscard]] std::string get_name() const override {
    return fmt::format("cuda:{} ({})", device_.index, device_.name);
  }
  [[nodiscard]] VariantRegistry get_variant_registry() const override {
    return make_variant_registry(compiler_.target);
  }
  [[nodiscard]] i64 get_free_bytes() const override {
    return std::max<i64>(context_.get_free_bytes() - kReservedBytes, 0);
  }
  [[nodiscard]] const Compiler& get_compiler() const override { return compiler_; }

  [[nodiscard]] int get_device_index() const override { return device_.index; }

  std::shared_ptr<std::byte> allocate(i64 bytes) override { return allocate_on_device(bytes); }
  void fill(std::byte* destination, unsigned char value, i64 bytes) override {
    stream_.memset_async(destination, value, bytes);
  }
  void upload(std::byte* destination, std::span<const std::byte> source) override {
    transfers_.upload(destination, source);
  }
  Runnable download(std::span<std::byte> destination, const std::byte* source) override {
    return transfers_.download(destination, source);
  }
  Runnable capture_graph(Runnable runnable) override {
    return use_cuda_graphs_ ? stream_.capture_graph(std::move(runnable)) : runnable;
  }
  std::vector<double> measure_seconds(std::span<const Runnable> runnables) override {
    return stream_.time_tasks(runnables);
  }
  void synchronize() override { stream_.synchronize(); }

  std::shared_ptr<std::byte> allocate_host(i64 bytes) override {
    context_.make_current();
    return allocate_pinned_pages(bytes);
  }

  void set_sources(KernelSources sources) override {
    std::erase_if(kernels_,
                  [&](const auto& entry) { return sources.has_changes(entry.first.source_path, compiler_.sources); });
    compiler_.sources = std::move(sources);
  }

  i64 init_communicator(ProcessGroup& process_group, bool allow_device_sharing) override {
    return communicator_.emplace(process_group, device_.index, allow_device_sharing).get_ranks_per_device();
  }

  std::vector<TimedCall> trace_calls(const Runnable& rebind, const Runnable& runnable) override {
    timeline_.emplace(use_cuda_graphs_);
    rebind();
    const Timeline timeline = std::move(*std::exchange(timeline_, std::nullopt));
    runnable();  // warmup: the first launch of a CUDA graph is slow
    return timeline.measure_calls(runnable, stream_);
  }

  void set_profiling(bool enabled) override {
    synchronize();
    (enabled ? get_driver().cuProfilerStart : get_driver().cuProfilerStop)();
  }

  std::vector<Runnable> bind_ops(const std::vector<std::vector<SelectedVariant>>& op_lists,
                                 const BufferTable& memory) override {
    std::vector<std::vector<LoweredOp>> lowered(op_lists.size());
    std::set<KernelSpec> required_kernels;
    BufferTable op_memory = memory;
    for (size_t i = 0; i < op_lists.size(); ++i) {
      for (const SelectedVariant& selected : op_lists[i]) {
        op_memory.workspace = memory.workspace + selected.workspace_offset;
        lowered[i].push_back({selected.node, op_memory.workspace,
                              lower_op(selected.node->op, selected.variant, compiler_.target, &op_memory)});
        for (const Call& call : lowered[i].back().lowering.get_calls()) {
          for (KernelSpec& kernel : get_required_kernels(call)) required_kernels.insert(std::move(kernel));
        }
      }
    }
    load_kernels(required_kernels);

    std::vector<Runnable> runnables;
    for (const auto& lowered_ops : lowered) {
      std::vector<BoundCall> calls = bind_ops(lowered_ops, op_memory);
      for (BoundCall& call : calls) {
        if (timeline_) timeline_->instrument_call(call);
      }
      runnables.push_back(schedule_calls(std::move(calls), streams_));
    }
    return runnables;
  }

 private:
  std::vector<BoundCall> bind_ops(const std::vector<LoweredOp>& lowered_ops, BufferTable& memory) {
    std::vector<BoundCall> calls;
    const OpNode* previous = nullptr;
    for (const LoweredOp& lowered : lowered_ops) {
      const OpNode& node = *lowered.node;
      memory.workspace = lowered.workspace;
      const auto& side_stream_range = lowered.lowering.get_side_stream_range();
      for (size_t i = 0; i < lowered.lowering.get_calls().size(); ++i) {
        const bool on_side_stream =
            lowered_ops.size() > 1 && side_stream_range && i >= side_stream_range->first_call_index;
        const StreamKind default_stream_kind =
            node.phase == Phase::communication ? StreamKind::communication : StreamKind::main;
        const auto bind_typed_call = [&](const auto& call) { return bind_call(call, memory); };
        calls.push_back({node.label, node.phase,
                         with_error_context(
                             node.label, [&] { return std::visit(bind_typed_call, lowered.lowering.get_calls()[i]); }),
                         on_side_stream ? StreamKind::side : default_stream_kind,
                         lowered.get_access_set(memory, on_side_stream)});
      }
      if (previous != nullptr && can_group_collectives(*previous, node)) {
        merge_into_nccl_group(calls[calls.size() - 2], calls.back());
        calls.pop_back();
      }
      previous = &node;
    }
    return calls;
  }

  std::vector<KernelSpec> get_required_kernels(const Call& call) {
    if (const auto* kernel_call = std::get_if<KernelCall>(&call)) return {kernel_call->kernel};
    if (const auto* gemm_call = std::get_if<GemmCall>(&call)) return autotuner_.get_required_kernels(gemm_call->op);
    return {};
  }

  void load_kernels(const std::set<KernelSpec>& required_kernels) {
    const Stopwatch stopwatch;
    std::vector<KernelSpec> missing;
    std::copy_if(required_kernels.begin(), required_kernels.end(), std::back_inserter(missing),
                 [&](const auto& spec) { return !kernels_.contains(spec); });
    size_t cache_hit_count = 0;
    for (const CompiledKernel& compiled : compiler_.compile_all(missing)) {
      kernels_.emplace(compiled.spec, compiled);
      cache_hit_count += compiled.cached ? 1 : 0;
    }
    if (std::exchange(quiet_, true) || missing.empty()) return;  // log only the first load; later ones are small
    log_info("kernels  {} for {}: {} compiled, {} from the cache, in {:.2f} s", missing.size(),
             compiler_.target.get_architecture_name(), missing.size() - cache_hit_count, cache_hit_count,
             stopwatch.get_elapsed_seconds());
  }

  using Launcher = std::function<void(const Stream&)>;

  Launcher bind_call(const KernelCall& call, const BufferTable& /*memory*/) {
    return [kernel = kernels_.at(call.kernel), argument = call.argument](const Stream& stream) {
      kernel.launch(stream, argument.data());
    };
  }

  Launcher bind_call(const GemmCall& call, const BufferTable& memory) {
    const CublasLtGemm gemm(cublaslt_, call.op, memory, memory.get_pointer(call.workspace));
    return [gemm, algorithm = autotuner_.select_algorithm(call.op, gemm)](const Stream& stream) {
      gemm.launch(algorithm, stream);
    };
  }

  static Launcher bind_call(const MemsetCall& call, const BufferTable& memory) {
    return [address = memory.get_pointer(call.values), bytes = call.values.get_size_bytes()](const Stream& stream) {
      stream.memset_async(address, 0, bytes);
    };
  }

  Launcher bind_call(const Collective& op, const BufferTable& memory) {
    return communicator_.value().bind_collective(op, memory);
  }

  DeviceInfo device_;
  bool use_cuda_graphs_;
  bool quiet_;
  Context context_;
  Compiler compiler_;
  Streams streams_;
  const Stream& stream_ = streams_.front();
  TransferQueue transfers_;
  CublasLtHandle cublaslt_;
  std::map<KernelSpec, Kernel> kernels_;
  GemmAutotuner autotuner_;
  std::optional<Communicator> communicator_;
  std::optional<Timeline> timeline_;
};

}  // namespace

std::unique_ptr<CudaBackend> make_backend(BackendSettings settings) {
  get_driver();
  // Load the libraries while the driver initializes. A load error is ignored here: the backend's constructor hits it
  // again and reports it.
  const auto preloading = std::async(std::launch::async, [] {
    get_nvrtc_info();
    get_cublaslt_info();
  });
  const DeviceInfo device = select_device(settings.device_index, settings.local_rank);
  return std::make_unique<GpuBackend>(device, std::move(settings));
}

}  // namespace kiln::cuda
