#include "cli/option_equivalents.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace kiln::cli {

std::span<const OptionEquivalent> get_option_equivalents() {
  static constexpr OptionEquivalent kEquivalents[] = {
      {"model_name_or_path model_name config_name", "model"},
      {"tokenizer_name", "tokenizer"},
      {"train_file dataset dataset_name data_files", "data", "It takes local files, directories or glob patterns"},
      {"validation_file eval_dataset", "val"},
      {"dataset_text_field", "text-field"},
      {"output_dir", "out"},
      {"overwrite_output_dir", "overwrite"},
      {"resume_from_checkpoint", "resume", "It continues the run in --out from its last checkpoint"},
      {"batch_size", "batch"},
      {"per_device_train_batch_size", "micro-batch", "The global batch size is --batch"},
      {"per_device_eval_batch_size", "batch", {}, "stride"},
      {"gradient_accumulation_steps", "batch",
       "It is the global batch size: kiln accumulates gradients over micro-batches of --micro-batch sequences",
       "micro-batch"},
      {"gradient_checkpointing", "memory-limit",
       "kiln enables activation recomputation when a micro-batch does not fit in memory", "micro-batch"},
      {"max_length max_seq_length block_size", "seq"},
      {"max_steps", "steps"},
      {"num_train_epochs", "epochs"},
      {"learning_rate", "lr"},
      {"lr_scheduler_type", "schedule"},
      {"warmup_steps", "warmup"},
      {"warmup_ratio", "warmup", "It takes a number of steps"},
      {"optim", "optimizer"},
      {"adam_beta1", "beta1"},
      {"adam_beta2", "beta2"},
      {"adam_epsilon", "epsilon"},
      {"max_grad_norm", "clip"},
      {"data_seed", "seed"},
      {"eval_steps eval_strategy evaluation_strategy", "eval-every"},
      {"early_stopping_patience", "patience"},
      {"save_steps save_strategy", "checkpoint-every"},
      {"save_total_limit", "keep-checkpoints"},
      {"report_to logging_dir", "tensorboard", "The events are written to the run directory"},
      {"bf16 dtype torch_dtype mixed_precision", "precision", "For example, use --precision bf16"},
      {"fp16", "precision", "kiln has no fp16; use --precision bf16"},
      {"use_cpu no_cuda device_map", "device"},
      {"load_in_8bit", "int8"},
      {"nproc_per_node num_processes", "gpus"},
      {"ddp_timeout", "rank-timeout"},
      {"ddp_bucket_cap_mb", "bucket-mib"},
      {"max_new_tokens", "tokens", {}, "temperature"},
      {"max_length", "tokens", "It counts only the new tokens", "temperature"},
      {"do_sample", "temperature", "A temperature of 0 selects greedy decoding"},
      {"num_beams", "beams"},
      {"num_return_sequences", "samples"},
      {"stop_strings", "stop"},
  };
  return kEquivalents;
}

const OptionEquivalent* find_option_equivalent(std::string foreign_name, const OptionTable& options) {
  foreign_name.erase(0, foreign_name.find_first_not_of('-'));
  std::replace(foreign_name.begin(), foreign_name.end(), '-', '_');
  const auto has_option = [&](std::string_view key) { return options.find_option(std::string(key)) != nullptr; };
  for (const OptionEquivalent& equivalent : get_option_equivalents()) {
    if (std::ranges::count(split_string(equivalent.foreign_names, ' '), foreign_name) == 0) continue;
    if (has_option(equivalent.key) && (equivalent.required_key.empty() || has_option(equivalent.required_key))) {
      return &equivalent;
    }
  }
  return nullptr;
}

}  // namespace kiln::cli
