// A checkpoint is a model directory plus the remaining training state, in optimizer.safetensors and state.json.
#pragma once

#include <future>

#include "base/clock.hpp"
#include "checkpoint/run_directory.hpp"
#include "train/trainer.hpp"

namespace kiln {

/// Loads the optimizer state from `checkpoint_directory`. `trainer` must have been built from that checkpoint's model.
void restore_training_state(const fs::path& checkpoint_directory, const Trainer& trainer);

/// Takes part in the collectives of Checkpointer::create_snapshot. Called by every rank except rank 0.
void send_checkpoint_shards(const Trainer& trainer);

/// Saves checkpoints asynchronously: training blocks only while the state is copied to host memory, and a background
/// thread writes the files.
class Checkpointer {
 public:
  Checkpointer(const Device& device, const Trainer& trainer, const ModelConfig& config, const Tokenizer* tokenizer,
               const RunDirectory& run_directory, i64 keep_count);

  /// Copies the training state to host memory, replacing any pending snapshot. First waits for a write in progress.
  /// Call it between steps.
  void create_snapshot(const RunState& run_state);

  /// Starts writing the pending snapshot, if there is one. Only the next forward pass shows whether an optimizer step
  /// left the weights finite, so the caller should wait for its result first.
  void start_write();

  [[nodiscard]] bool is_idle() const { return !pending_run_state_ && !write_future_.valid(); }
  [[nodiscard]] bool has_pending_snapshot() const { return pending_run_state_.has_value(); }

  /// Returns the log message of a completed write, once, or rethrows its error. If `blocking`, waits for the write.
  std::optional<std::string> poll_result(bool blocking);

 private:
  /// Writes the snapshot to `directory`, and returns the hash of each safetensors file.
  [[nodiscard]] FileChecksums write_files(const fs::path& directory) const;

  Backend& backend_;
  const Trainer& trainer_;
  const ModelConfig& config_;
  const Tokenizer* tokenizer_;
  const RunDirectory& run_directory_;
  i64 keep_count_;
  std::shared_future<std::shared_ptr<std::byte>> snapshot_buffer_;
  std::vector<std::string> error_feedback_by_rank_;
  std::optional<RunState> pending_run_state_;  // Set while a snapshot is waiting for start_write.
  std::string snapshot_summary_;               // Duration and memory usage of the snapshot, for the log message.
  std::optional<std::string> unreported_result_;
  std::future<std::string> write_future_;  // Declared last, so that a write finishes before its inputs are destroyed.
};

}  // namespace kiln
