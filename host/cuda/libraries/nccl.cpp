#include "cuda/libraries/nccl.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.hpp"
#include "base/text.hpp"
#include "distributed/process_group.hpp"

namespace kiln::cuda {

// The subset of the NCCL 2 API that kiln uses, declared here so that the build does not require nccl.h.
enum class NcclStatus { success };
enum class NcclType { i32 = 2, f32 = 7, bf16 = 9 };
enum class NcclReduction { sum = 0, max = 2 };
using NcclUniqueId = std::array<char, 128>;

template <class Signature>
static void check_status(NcclStatus status, const LibraryFunction<Signature>& function);

namespace {

SharedLibrary open_nccl() {
  try {
    return open_library("libnccl.so.2");
  } catch (const Error& error) {
    throw_runtime_error("{}; multi-GPU training requires it. To install it, run: {}", error.what(),
                        format_nccl_install_command());
  }
}

struct NcclApi {
  using SendRecvSignature = NcclStatus(void*, size_t, NcclType, int, void*, CUstream);

  SharedLibrary library = open_nccl();
  LibraryFunction<const char*(NcclStatus)> get_error_string{library, "ncclGetErrorString"};
  LibraryFunction<const char*(void*)> get_last_error{library, "ncclGetLastError"};
  LibraryFunction<NcclStatus(int*)> get_version{library, "ncclGetVersion"};
  LibraryFunction<NcclStatus(NcclUniqueId*)> get_unique_id{library, "ncclGetUniqueId"};
  LibraryFunction<NcclStatus(void**, int, NcclUniqueId, int)> comm_init_rank{library, "ncclCommInitRank"};
  LibraryFunction<NcclStatus(void*)> comm_destroy{library, "ncclCommDestroy"};
  LibraryFunction<NcclStatus(void*, void*, size_t, NcclType, NcclReduction, void*, CUstream)> all_reduce{
      library, "ncclAllReduce"};
  LibraryFunction<NcclStatus(void*, void*, size_t, NcclType, NcclReduction, int, void*, CUstream)> reduce{library,
                                                                                                          "ncclReduce"};
  LibraryFunction<NcclStatus(void*, void*, size_t, NcclType, int, void*, CUstream)> broadcast{library, "ncclBroadcast"};
  LibraryFunction<NcclStatus(const void*, void*, size_t, NcclType, void*, CUstream)> all_gather{library,
                                                                                                "ncclAllGather"};
  LibraryFunction<SendRecvSignature> send{library, "ncclSend"};
  LibraryFunction<SendRecvSignature> recv{library, "ncclRecv"};
  LibraryFunction<NcclStatus()> group_start{library, "ncclGroupStart"};
  LibraryFunction<NcclStatus()> group_end{library, "ncclGroupEnd"};
};

const NcclApi& get_nccl_api() {
  static const NcclApi api;
  return api;
}

NcclType to_nccl_type(DType dtype) {
  if (dtype == DType::i32) return NcclType::i32;
  return dtype == DType::bf16 ? NcclType::bf16 : NcclType::f32;
}

/// Sets the environment variable unless it is already set.
void set_default_env(const char* variable, const std::string& value) { setenv(variable, value.c_str(), 0); }

/// NCCL rejects two ranks on one GPU unless their NCCL_HOSTID values differ, in which case they communicate through
/// sockets. Returns the number of ranks on this GPU.
i64 configure_device_sharing(ProcessGroup& process_group, int device_index, bool allow_device_sharing) {
  using Uuid = std::array<char, 16>;
  Uuid local_uuid{};
  CUdevice device = 0;
  get_driver().cuDeviceGet(&device, device_index);
  LibraryFunction<CUresult(Uuid*, CUdevice)>(get_driver().library, "cuDeviceGetUuid_v2")(&local_uuid, device);
  const std::vector<Uuid> uuids = process_group.all_gather(local_uuid);
  const size_t gpu_count = std::set(uuids.begin(), uuids.end()).size();
  if (gpu_count == uuids.size()) return 1;
  if (!allow_device_sharing && !get_env("NCCL_HOSTID")) {
    throw_invalid_input(
        "there are {} ranks but only {}; start fewer ranks or, for testing, run them on one GPU with --device cuda:0",
        uuids.size(), pluralize(static_cast<i64>(gpu_count), "GPU"));
  }
  log_info("warning: several ranks share a GPU, which is slower than one rank");
  set_default_env("NCCL_HOSTID", fmt::format("kiln-rank-{}", process_group.get_rank()));
  set_default_env("NCCL_IB_DISABLE", "1");
  return std::count(uuids.begin(), uuids.end(), local_uuid);
}

}  // namespace

template <class Signature>
static void check_status(NcclStatus status, const LibraryFunction<Signature>& function) {
  if (status == NcclStatus::success) return;
  throw_runtime_error("{} failed: {}. {}", function.name, get_nccl_api().get_error_string.unchecked(status),
                      get_nccl_api().get_last_error.unchecked(nullptr));
}

NcclInfo get_nccl_info() {
  int version = 0;
  get_nccl_api().get_version(&version);
  return {get_nccl_api().library.get_path(),
          fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)};
}

void run_in_nccl_group(const std::function<void()>& enqueue_collectives) {
  get_nccl_api().group_start();
  enqueue_collectives();
  get_nccl_api().group_end();
}

Communicator::Communicator(ProcessGroup& process_group, int device_index, bool allow_device_sharing)
    : rank_(static_cast<int>(process_group.get_rank())),
      world_size_(static_cast<int>(process_group.get_world_size())),
      ranks_per_device_(configure_device_sharing(process_group, device_index, allow_device_sharing)) {
  set_default_env("NCCL_RUNTIME_CONNECT", "0");  // allocate NCCL's buffers before free memory is measured
  if (process_group.get_rank_config().is_local()) set_default_env("NCCL_SOCKET_IFNAME", "lo");
  process_group.check_equal_across_ranks({{"NCCL's version", get_nccl_info().version}});
  NcclUniqueId id{};
  if (process_group.is_root()) get_nccl_api().get_unique_id(&id);
  get_nccl_api().comm_init_rank(&handle_, world_size_, process_group.all_gather(id).front(), rank_);
}

Communicator::~Communicator() {
  // ncclCommDestroy waits for the other ranks, so it could hang during exception unwinding.
  if (std::uncaught_exceptions() == 0) get_nccl_api().comm_destroy.unchecked(handle_);
}

std::function<void(const Stream&)> Communicator::bind_collective(const Collective& op, const BufferTable& memory) {
  if (connected_kinds_.insert(op.kind).second) {
    // Run a warmup collective: NCCL creates some connections on first use, which should not be during graph capture.
    constexpr i64 kElementsPerRank = 1024;
    const Tensor warmup_tensor{0, 0, DType::f32, world_size_, kElementsPerRank};
    std::vector<i64> shard_offsets(world_size_ + 1);
    for (int rank = 0; rank <= world_size_; ++rank) shard_offsets[rank] = rank * kElementsPerRank;
    const auto warmup_buffer = allocate_on_device(2 * warmup_tensor.get_size_bytes());
    const Stream stream;
    launch_collective({op.kind, warmup_tensor, shard_offsets, warmup_tensor.slice_rows(world_size_, world_size_)},
                      {{warmup_buffer.get()}}, stream);
    stream.synchronize();
  }
  return [this, op, memory](const Stream& stream) { launch_collective(op, memory, stream); };
}

void Communicator::launch_collective(const Collective& op, const BufferTable& memory, const Stream& stream) const {
  const NcclType type = to_nccl_type(op.values.dtype);
  auto* const values = memory.get_pointer<std::byte>(op.values);
  if (op.kind == Collective::all_reduce_sum || op.kind == Collective::all_reduce_max) {
    const NcclReduction reduction = op.kind == Collective::all_reduce_sum ? NcclReduction::sum : NcclReduction::max;
    return get_nccl_api().all_reduce(values, values, op.values.size(), type, reduction, handle_, stream.get());
  }
  const auto get_shard_pointer = [&](const Tensor& tensor, int rank) {
    return memory.get_pointer<std::byte>(op.get_shard(tensor, rank));
  };
  const auto has_different_size = [&](i64 start, i64 end) { return end - start != op.shard_offsets[1]; };
  if (op.kind == Collective::all_gather &&
      std::ranges::adjacent_find(op.shard_offsets, has_different_size) == op.shard_offsets.end()) {
    return get_nccl_api().all_gather(get_shard_pointer(op.values, rank_), values, op.shard_offsets[1], type, handle_,
                                     stream.get());
  }
  // ncclReduceScatter and ncclAllGather require equal shard sizes, so issue one operation per shard.
  run_in_nccl_group([&] {
    for (int owner = 0; owner < world_size_; ++owner) {
      std::byte* const shard = get_shard_pointer(op.values, owner);
      const i64 element_count = op.get_shard(op.values, owner).size();
      if (element_count == 0) continue;
      if (op.kind == Collective::reduce_scatter) {
        get_nccl_api().reduce(shard, shard, element_count, type, NcclReduction::sum, owner, handle_, stream.get());
      } else if (op.kind == Collective::all_gather) {
        get_nccl_api().broadcast(shard, shard, element_count, type, owner, handle_, stream.get());
      } else {
        get_nccl_api().send(shard, element_count, type, owner, handle_, stream.get());
        get_nccl_api().recv(get_shard_pointer(op.recv_buffer, owner), element_count, type, owner, handle_,
                            stream.get());
      }
    }
  });
}

}  // namespace kiln::cuda
