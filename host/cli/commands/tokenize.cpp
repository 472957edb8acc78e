#include <fmt/ranges.h>

#include "base/clock.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/commands/commands.hpp"
#include "cli/data_options.hpp"
#include "cli/options.hpp"
#include "data/text/bpe_trainer.hpp"
#include "data/text/documents.hpp"
#include "data/token_dataset.hpp"
#include "runtime/model_tokenizer.hpp"
#include "runtime/stop_signals.hpp"

namespace kiln::cli {
namespace {

struct TokenizeOptions {
  std::vector<std::string> files;
  std::string tokenizer;
  fs::path output_path;
  std::optional<i64> max_shard_tokens, vocab_size;
  DataSettings data;
  bool decode = false;
  bool overwrite = false;
  bool json = false;
};

/// Without `overwrite`, only an empty file or a shard written by `kiln tokenize` may be replaced.
void check_replaceable(const fs::path& path, bool overwrite) {
  if (!fs::is_regular_file(path))
    throw_invalid_input("--out {} is not a regular file; specify a file, such as train.bin", path.string());
  const MappedFile file(path);
  if (overwrite || file.get_bytes().empty() || is_kiln_shard(file.get_bytes())) return;
  throw_invalid_input("{} exists and is not a shard written by kiln; choose another --out or add --overwrite",
                      path.string());
}

void write_shards(const TokenizeOptions& options, const Tokenizer& tokenizer) {
  if (options.output_path.empty())
    throw_invalid_input("tokenize requires --out with the output shard's path, such as train.bin");
  if (!options.output_path.has_filename())
    throw_invalid_input("--out {} is a directory; specify a file, such as train.bin", options.output_path.string());
  std::vector<fs::path> files = expand_paths(options.files, MixedFormatPolicy::allow);
  for (const fs::path& existing_shard : list_shard_files(options.output_path)) {
    check_replaceable(existing_shard, options.overwrite);
    const auto is_existing_shard = [&](const fs::path& file) { return fs::equivalent(file, existing_shard); };
    const MappedFile content(existing_shard);
    // The input directory may contain the output shards of a previous run.
    if (files.size() > 1 && is_kiln_shard(content.get_bytes())) std::erase_if(files, is_existing_shard);
    if (!content.get_bytes().empty() && std::ranges::any_of(files, is_existing_shard)) {
      throw_invalid_input("{} is an input file and would be overwritten; choose another --out",
                          existing_shard.string());
    }
  }
  make_directories(fs::absolute(options.output_path).parent_path());

  const Stopwatch stopwatch;
  install_stop_signal_handlers();
  ShardWriter writer(options.output_path, tokenizer, options.tokenizer,
                     options.max_shard_tokens.value_or(kMaxShardTokens));
  const TokenizationStats totals =
      tokenize_files(files, options.data, tokenizer, [&](std::span<const i32> ids, bool include_in_loss) {
        throw_if_stop_requested();
        writer.write(ids, include_in_loss);
      });
  throw_if_stop_requested();  // the same Ctrl-C may have truncated piped input
  const std::vector<fs::path> shard_paths = writer.finish();
  const std::vector<std::string> shards(shard_paths.begin(), shard_paths.end());
  if (options.json) {
    fmt::print("{}\n", serialize_json({{"shards", shards},
                                       {"tokens", totals.token_count},
                                       {"documents", totals.document_count},
                                       {"bytes", totals.byte_count},
                                       {"elapsed_s", stopwatch.get_elapsed_seconds()}}));
    return;
  }
  fmt::print("Wrote {} tokens to {}{}, from {} in {}\n", format_count(totals.token_count), shards.front(),
             shards.size() > 1 ? " through " + shards.back() : "", format_bytes(totals.byte_count),
             pluralize(totals.document_count, "document"));
}

void print_decoded_text(const TokenizeOptions& options, const Tokenizer& tokenizer) {
  constexpr i64 kChunkTokens = i64{1} << 16;
  if (!options.output_path.empty() || options.json)
    throw_invalid_input("--decode writes the text to standard output; omit --out and --json");
  const TokenDataset dataset = TokenDataset::load(options.files, &tokenizer, tokenizer.get_vocab_size(), options.data);
  for (i64 token_offset = 0; token_offset < dataset.size() && std::ferror(stdout) == 0; token_offset += kChunkTokens) {
    std::vector<i32> tokens(std::min(kChunkTokens, dataset.size() - token_offset));
    dataset.read_tokens(token_offset, tokens);
    std::string text;
    for (const i32 token : tokens) text += tokenizer.decode(token);
    std::fwrite(text.data(), 1, text.size(), stdout);
  }
}

void write_tokenizer(const TokenizeOptions& options, i64 vocab_size) {
  if (!options.tokenizer.empty() || options.decode || options.max_shard_tokens) {
    throw_invalid_input("--vocab-size trains a new tokenizer; omit --tokenizer, --decode and --shard-tokens");
  }
  if (options.output_path.empty())
    throw_invalid_input("--vocab-size requires --out with the output directory for the tokenizer");
  for (const char* name : {kTokenizerFileName, kTokenizerConfigFileName, "vocab.json"}) {
    if (options.overwrite || !fs::exists(options.output_path / name)) continue;
    throw_invalid_input("{} already contains a tokenizer; choose another --out or add --overwrite",
                        options.output_path.string());
  }
  const std::vector<fs::path> files = expand_paths(options.files);
  make_directories(options.output_path);
  write_vocabulary(train_bpe_vocabulary(files, options.data, vocab_size), options.output_path);
  if (options.json) {
    fmt::print("{}\n", serialize_json({{"tokenizer", options.output_path.string()}, {"vocab_size", vocab_size}}));
  } else {
    fmt::print("Wrote a tokenizer of {} tokens to {}\n", format_count(vocab_size), options.output_path.string());
  }
}

void run_tokenize(const TokenizeOptions& options) {
  if (options.files.empty())
    throw_invalid_input("tokenize requires input: text or JSON Lines files, directories or glob patterns");
  if (options.vocab_size) return write_tokenizer(options, *options.vocab_size);
  if (options.tokenizer.empty()) {
    throw_invalid_input("tokenize requires --tokenizer, such as gpt2{}",
                        options.decode ? "" : ", or --vocab-size to train one");
  }
  const auto tokenizer = load_tokenizer(resolve_tokenizer_path(options.tokenizer));
  (options.decode ? print_decoded_text : write_shards)(options, *tokenizer);
}

void add_tokenize_command(Command& root) {
  Command& command = root.add_subcommand("tokenize", "Tokenize text into token shards, or train a BPE tokenizer",
                                         "kiln tokenize books/ --tokenizer gpt2 --out books.bin\n"
                                         "kiln tokenize books/ --vocab-size 8192 --out my-tokenizer");
  auto& options = command.create_options<TokenizeOptions>();
  command.add_list(
      "FILE", "",
      "Input (text or JSON Lines, optionally gzip- or zstd-compressed): files, directories or glob patterns",
      options.files);
  command.add_text("--tokenizer", "T", "Tokenizer: bytes, gpt2, a Hub model ID, a directory or a file",
                   options.tokenizer);
  command.add_path("--out", "PATH", "Output shard file; with --vocab-size, output directory for the tokenizer",
                   options.output_path);
  command.add_number("--shard-tokens", {1, kMaxShardTokens},
                     "Maximum number of tokens per shard; multiple shards get numbered file names",
                     options.max_shard_tokens);
  command.add_number("--vocab-size", {kMinVocabSize, kMaxVocabSize}, "Train a BPE tokenizer with this vocabulary size",
                     options.vocab_size);
  command.add_flag("--decode", "Decode token shards and print the text", options.decode);
  command.add_flag("--overwrite", "Overwrite existing files at --out", options.overwrite);
  add_data_options(command, options.data);
  add_json_option(command, options.json);
  command.set_action([&options] { run_tokenize(options); });
}

const Registration tokenize_registration(40, add_tokenize_command);

}  // namespace
}  // namespace kiln::cli
