#include "train/checkpointer.hpp"

#include <fmt/ranges.h>
#include <omp.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <utility>

#include "base/error.hpp"

namespace kiln {
namespace {

constexpr const char* kOptimizerFileName = "optimizer.safetensors";

/// A state with one value per weight: master weights, an Adam moment or the EMA.
struct ParameterState {
  const char* name;
  GroupTensors buffers;
  bool has_sharded_layout = true;  // Each rank stores only its own shard, contiguously.
};

/// The first entry (the EMA if enabled, otherwise the master weights) is saved as the model. The others are saved in
/// the optimizer file.
std::vector<ParameterState> list_parameter_states(const TrainingProgram& training_program) {
  GroupTensors master_weights;
  for (size_t i = 0; i < master_weights.size(); ++i)
    master_weights[i] = training_program.parameters.get_groups()[i].master;
  // The names are checkpoint keys: adam_mean is exp_avg, adam_variance is exp_avg_sq, and average is the EMA.
  std::vector<ParameterState> parameter_states = {{"master", master_weights, false},
                                                  {"adam_mean", training_program.moments.exp_avg},
                                                  {"adam_variance", training_program.moments.exp_avg_sq}};
  if (training_program.ema)
    parameter_states.insert(parameter_states.begin(), {"average", training_program.ema->values});
  return parameter_states;
}

/// Returns the unpadded view of `parameter` in `parameter_state`, using the unsharded layout.
Tensor get_state_tensor(const ParameterState& parameter_state, const Parameter& parameter) {
  Tensor tensor = parameter.view_unpadded(parameter.master);
  tensor.buffer_index = parameter_state.buffers[parameter.group_index].buffer_index;
  return tensor;
}

std::string get_state_key(const ParameterState& parameter_state, const Parameter& parameter) {
  return parameter.name + "." + parameter_state.name;
}

Shape get_stored_shape(const Parameter& parameter) { return get_parameter_shape(parameter, WeightLayout::out_by_in); }

/// Returns the FP8 scale tensors. Their buffer names are their checkpoint keys.
std::vector<Tensor> list_fp8_scale_tensors(const TrainingProgram& training_program) {
  if (!training_program.fp8_scales) return {};
  return {training_program.fp8_scales->get_update_op().forward_scales,
          training_program.fp8_scales->get_update_op().gradient_scales};
}

/// Returns every buffer in a snapshot, with its unsharded size.
std::vector<Tensor> list_state_buffers(const TrainingProgram& training_program) {
  std::vector<Tensor> buffers;
  for (const ParameterState& parameter_state : list_parameter_states(training_program)) {
    for (size_t i = 0; i < parameter_state.buffers.size(); ++i) {
      buffers.emplace_back(training_program.program.view_buffer(training_program.parameters.get_groups()[i].master))
          .buffer_index = parameter_state.buffers[i].buffer_index;
    }
  }
  for (const Tensor& scales : list_fp8_scale_tensors(training_program)) buffers.push_back(scales);
  return buffers;
}

/// The 1-bit error feedback is valid only for the same rank, world size and bucket size, so the key holds all three.
std::string get_error_feedback_key(const DataParallelConfig& data_parallel_config, i64 rank) {
  return fmt::format("residuals.{}_of_{}.bucket_mib_{}", rank, data_parallel_config.world_size,
                     data_parallel_config.bucket_mib);
}

/// Uploads tensor `key` to `destination`. Returns false if `file` has no tensor with that key and shape.
bool try_restore_tensor(const SafetensorsFile& file, const std::string& key, const Tensor& destination,
                        const Executable& executable) {
  const auto it = file.get_tensors().find(key);
  if (it == file.get_tensors().end() || it->second.shape != Shape{destination.row_count, destination.column_count})
    return false;
  std::vector<float> scratch;
  upload_stored_tensor(it->second, false, destination, scratch, executable);
  return true;
}

i64 count_state_bytes(const TrainingProgram& training_program) {
  i64 total_bytes = 0;
  for (const Tensor& buffer : list_state_buffers(training_program)) total_bytes += buffer.get_size_bytes();
  return total_bytes;
}

/// Returns the address of each state buffer within the host snapshot that starts at `address`.
BufferTable make_snapshot_buffer_table(const TrainingProgram& training_program, std::byte* address) {
  BufferTable buffer_table{std::vector<std::byte*>(training_program.program.buffers.size())};
  for (const Tensor& buffer : list_state_buffers(training_program))
    buffer_table.buffers[buffer.buffer_index] = std::exchange(address, address + buffer.get_size_bytes());
  return buffer_table;
}

/// Gathers the state buffers into `snapshot_buffers`. All ranks must call this; ranks other than 0 pass null.
/// On rank 0, returns the error feedback of each rank.
std::vector<std::string> gather_training_state(const Trainer& trainer, const BufferTable* snapshot_buffers) {
  for (const Tensor& buffer : list_state_buffers(trainer.get_program())) {
    trainer.gather_and_download(buffer, snapshot_buffers != nullptr
                                            ? std::span(snapshot_buffers->get_pointer(buffer), buffer.size())
                                            : std::span<float>());
  }
  const Tensor& error_feedback = trainer.get_program().error_feedback;
  const std::vector<float> local_error_feedback =
      error_feedback ? trainer.get_executable().download(error_feedback) : std::vector<float>();
  // This gather runs even without error feedback, because it detects a rank that failed during the copy.
  return trainer.get_process_group().gather(to_byte_view(std::span(local_error_feedback)));
}

/// Returns the resident set size of this process, excluding file-backed pages.
i64 get_private_resident_bytes() {
  i64 total_pages = 0;
  i64 resident_pages = 0;
  i64 shared_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages >> shared_pages;
  return (resident_pages - shared_pages) * sysconf(_SC_PAGESIZE);
}

}  // namespace

void restore_training_state(const fs::path& checkpoint_directory, const Trainer& trainer) {
  const TrainingProgram& training_program = trainer.get_program();
  const Executable& executable = trainer.get_executable();
  if (training_program.ema) executable.run_graph(training_program.ema->swap_weights);
  const fs::path path = checkpoint_directory / kOptimizerFileName;
  const SafetensorsFile file(path);
  std::vector<float> scratch;
  const std::vector<ParameterState> parameter_states = list_parameter_states(training_program);
  for (const ParameterState& parameter_state : std::span(parameter_states).subspan(1)) {
    for (const Parameter& parameter : training_program.parameters.get_all()) {
      const auto it = file.get_tensors().find(get_state_key(parameter_state, parameter));
      if (it == file.get_tensors().end() || it->second.shape != get_stored_shape(parameter)) {
        throw_invalid_input("{} lacks a tensor {} of shape {}", path.string(),
                            get_state_key(parameter_state, parameter), get_stored_shape(parameter));
      }
      if (!parameter_state.has_sharded_layout) {
        upload_stored_tensor(it->second, false, get_state_tensor(parameter_state, parameter), scratch, executable);
      } else if (const std::optional<ParameterRange> local_range =
                     training_program.sharding.find_local_range(parameter)) {
        upload_stored_tensor(it->second.slice(local_range->offset - parameter.get_element_offset(), local_range->count),
                             false, local_range->slice_state(parameter_state.buffers), scratch, executable);
      }
    }
  }
  for (const Tensor& scales : list_fp8_scale_tensors(training_program)) {
    // A checkpoint of another precision has no FP8 scales. The first step then computes them.
    try_restore_tensor(file, training_program.program.buffers[scales.buffer_index].name, scales, executable);
  }
  const DataParallelConfig& data_parallel_config = training_program.sharding.get_data_parallel_config();
  if (training_program.error_feedback &&
      !try_restore_tensor(file, get_error_feedback_key(data_parallel_config, data_parallel_config.rank),
                          training_program.error_feedback, executable)) {
    log_info(
        "the checkpoint has no 1-bit error feedback for {} ranks and this bucket size, so it is initialized to zero",
        data_parallel_config.world_size);
  }
  executable.run_graph(training_program.cast_weights);
}

void send_checkpoint_shards(const Trainer& trainer) { gather_training_state(trainer, nullptr); }

Checkpointer::Checkpointer(const Device& device, const Trainer& trainer, const ModelConfig& config,
                           const Tokenizer* tokenizer, const RunDirectory& run_directory, i64 keep_count)
    : backend_(*device.backend),
      trainer_(trainer),
      config_(config),
      tokenizer_(tokenizer),
      run_directory_(run_directory),
      keep_count_(keep_count),
      snapshot_buffer_(std::async(std::launch::async, [this] {
        return with_error_context("the checkpoint buffer in host memory (--keep-checkpoints 0 disables it)",
                                  [this] { return backend_.allocate_host(count_state_bytes(trainer_.get_program())); });
      })) {}

void Checkpointer::create_snapshot(const RunState& run_state) {
  const Stopwatch stopwatch;
  unreported_result_ = poll_result(true);
  const BufferTable snapshot_buffers = make_snapshot_buffer_table(trainer_.get_program(), snapshot_buffer_.get().get());
  pending_run_state_.reset();
  error_feedback_by_rank_ = gather_training_state(trainer_, &snapshot_buffers);
  pending_run_state_ = run_state;
  const double host_mib = std::ldexp(get_private_resident_bytes(), -20);
  const double device_free_mib = std::ldexp(backend_.get_free_bytes(), -20);
  snapshot_summary_ = fmt::format("paused {:.1f} ms; host memory {:.1f} MiB, free on the device {:.1f} MiB",
                                  1e3 * stopwatch.get_elapsed_seconds(), host_mib, device_free_mib);
}

void Checkpointer::start_write() {
  if (!pending_run_state_) return;
  write_future_ =
      std::async(std::launch::async, [this, run_state = *pending_run_state_, snapshot_summary = snapshot_summary_] {
        omp_set_num_threads(1);  // Leave the other cores to the training loop.
        const Stopwatch stopwatch;
        run_directory_.save_checkpoint(run_state, keep_count_, [this](const fs::path& temporary_directory) {
          return write_files(temporary_directory);
        });
        return fmt::format("saved {} in {:.2f} s; {}",
                           run_directory_.get_checkpoint_directory(run_state.progress.step).string(),
                           stopwatch.get_elapsed_seconds(), snapshot_summary);
      });
  pending_run_state_.reset();
}

std::optional<std::string> Checkpointer::poll_result(bool blocking) {
  if (unreported_result_) return std::exchange(unreported_result_, std::nullopt);
  if (!write_future_.valid()) return std::nullopt;
  if (!blocking && write_future_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return std::nullopt;
  return write_future_.get();
}

FileChecksums Checkpointer::write_files(const fs::path& directory) const {
  const TrainingProgram& training_program = trainer_.get_program();
  const BufferTable snapshot_buffers = make_snapshot_buffer_table(training_program, snapshot_buffer_.get().get());
  const std::vector<ParameterState> parameter_states = list_parameter_states(training_program);
  const auto make_stored_tensor = [&](const ParameterState& parameter_state, const Parameter& parameter) {
    const Tensor tensor = get_state_tensor(parameter_state, parameter);
    return make_float_tensor_view(std::span(snapshot_buffers.get_pointer(tensor), tensor.size()),
                                  get_stored_shape(parameter));
  };

  StoredTensors weights;
  for (const Parameter& parameter : training_program.parameters.get_all())
    weights[parameter.name] = make_stored_tensor(parameter_states.front(), parameter);
  const Model model{.config = config_,
                    .weights = std::make_shared<Weights>(snapshot_buffer_.get(), weights, WeightLayout::out_by_in)};
  const std::string weights_hash = export_model_directory(directory, model, DType::f32, tokenizer_);

  std::vector<TensorToSave> optimizer_tensors;
  const auto add_optimizer_tensor = [&](const std::string& key, const StoredTensor& tensor) {
    optimizer_tensors.push_back({key, tensor.shape, [tensor] { return tensor; }});
  };
  for (const ParameterState& parameter_state : std::span(parameter_states).subspan(1)) {
    for (const Parameter& parameter : training_program.parameters.get_all())
      add_optimizer_tensor(get_state_key(parameter_state, parameter), make_stored_tensor(parameter_state, parameter));
  }
  for (const Tensor& scales : list_fp8_scale_tensors(training_program)) {
    add_optimizer_tensor(training_program.program.buffers[scales.buffer_index].name,
                         make_float_tensor_view(std::span(snapshot_buffers.get_pointer(scales), scales.size()),
                                                {scales.row_count, scales.column_count}));
  }
  for (i64 rank = 0; training_program.error_feedback && rank < std::ssize(error_feedback_by_rank_); ++rank) {
    add_optimizer_tensor(get_error_feedback_key(training_program.sharding.get_data_parallel_config(), rank),
                         {"F32", {1, training_program.error_feedback.size()}, error_feedback_by_rank_[rank]});
  }
  return {{kWeightsFileName, weights_hash},
          {kOptimizerFileName, write_safetensors(directory / kOptimizerFileName, optimizer_tensors)}};
}

}  // namespace kiln
