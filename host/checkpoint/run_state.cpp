#include "checkpoint/run_state.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/json.hpp"

namespace kiln {
namespace {

constexpr i64 kFormatVersion = 1;
constexpr const char* kChecksumsFileName = "checksums.json";

/// Calls `parser` on the JSON object at `path`. Converts missing-key and type errors to errors that name the file.
template <class Parser>
auto parse_json_file(const fs::path& path, const Parser& parser) {
  const Json json = read_json_object(path);
  try {
    return parser(json);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw_invalid_input("{} is malformed: {}", path.string(), message.substr(message.find("] ") + 2));
  }
}

void check_format_version(const fs::path& path, i64 format_version) {
  if (format_version == kFormatVersion) return;
  throw_invalid_input("{} has format version {}, but this kiln supports version {}; upgrade kiln", path.string(),
                      format_version, kFormatVersion);
}

std::string compute_file_checksum(const fs::path& path) { return compute_hash(MappedFile(path).get_bytes()); }

OrderedJson to_nullable_json(const std::optional<double>& value) { return value ? OrderedJson(*value) : OrderedJson(); }

std::optional<double> parse_nullable_double(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

/// Updates the options of a run that kiln 0.1.0 saved.
void migrate_options(OptionValues& options) {
  options.insert({"optimizer", {"adamw"}});  // 0.1.0 omitted the default
  if (!options.contains("variant")) return;
  const std::map<std::string, std::string> renamed_variants = {{"block", "single_block"},
                                                               {"columns", "columnwise"},
                                                               {"cublaslt+pass", "cublaslt_unfused"},
                                                               {"flash", "flash_mma"},
                                                               {"heads", "block_per_head"},
                                                               {"parts", "two_stage"},
                                                               {"pass", "elementwise"},
                                                               {"plain", "simt"},
                                                               {"rows", "rowwise"},
                                                               {"search", "scan"},
                                                               {"split", "split_kv"},
                                                               {"tf32x3+pass", "tf32x3_unfused"},
                                                               {"then_pass", "unfused_quantize"},
                                                               {"tiles", "mma"},
                                                               {"vector", "gemv"},
                                                               {"vectorised", "simd"},
                                                               {"warps", "warp_per_row"}};
  for (std::string& variant : options["variant"]) {
    if (renamed_variants.contains(variant)) variant = renamed_variants.at(variant);
  }
}

}  // namespace

std::string RunState::format_option(const std::string& key) const {
  const auto it = options.find(key);
  return it == options.end() ? "unset" : fmt::format("{}", fmt::join(it->second, " "));
}

std::string serialize_run_state(const RunState& state) {
  const TrainingProgress& progress = state.progress;
  OrderedJson options = OrderedJson::object();
  for (const auto& [name, values] : state.options) {
    options[name] = values.size() == 1 ? OrderedJson(values.front()) : OrderedJson(values);
  }
  return serialize_json(OrderedJson{{"format", kFormatVersion},
                                    {"options", options},
                                    {"working_folder", state.working_directory.string()},
                                    {"training_data", state.training_data_fingerprint},
                                    {"validation_data", state.validation_data_fingerprint},
                                    {"arithmetic", state.numerics_description},
                                    {"step", progress.step},
                                    {"loss", progress.loss},
                                    {"lr", progress.learning_rate},
                                    {"elapsed_s", progress.elapsed_seconds},
                                    {"skipped_in_a_row", progress.consecutive_skipped_steps},
                                    {"val_loss", to_nullable_json(progress.validation_loss)},
                                    {"best_val_loss", to_nullable_json(progress.best_validation_loss)},
                                    {"best_step", progress.best_step},
                                    {"stalls", progress.evals_without_improvement}}) +
         '\n';
}

RunState read_run_state(const fs::path& path) {
  return parse_json_file(path, [&](const Json& json) {
    check_format_version(path, json.at("format"));
    OptionValues options;
    for (const auto& item : json.at("options").items()) {
      options[item.key()] = (item.value().is_array() ? item.value() : Json::array({item.value()}));
    }
    migrate_options(options);
    return RunState{.options = options,
                    .working_directory = json.at("working_folder").get<std::string>(),
                    .training_data_fingerprint = json.at("training_data"),
                    .validation_data_fingerprint = json.at("validation_data"),
                    .numerics_description = json.at("arithmetic"),
                    .progress = {.step = json.at("step"),
                                 .loss = parse_nullable_double(json.at("loss")).value_or(std::nan("")),
                                 .learning_rate = json.at("lr"),
                                 .elapsed_seconds = json.at("elapsed_s"),
                                 .consecutive_skipped_steps = json.at("skipped_in_a_row"),
                                 .validation_loss = parse_nullable_double(json.at("val_loss")),
                                 .best_validation_loss = parse_nullable_double(json.at("best_val_loss")),
                                 .best_step = json.at("best_step"),
                                 .evals_without_improvement = json.at("stalls")}};
  });
}

bool is_run_state_file(const fs::path& path) {
  return fs::is_regular_file(path) && MappedFile(path).get_bytes().find("\"working_folder\"") != std::string_view::npos;
}

void write_checksums(const fs::path& directory, const FileChecksums& precomputed) {
  OrderedJson checksums;
  for (const fs::path& file : list_files_recursively(directory)) {
    const std::string name = file.filename();
    checksums[name] = precomputed.contains(name) ? precomputed.at(name) : compute_file_checksum(file);
  }
  write_file(directory / kChecksumsFileName,
             serialize_json({{"format", kFormatVersion}, {"xxh3_128", checksums}}) + '\n');
}

std::optional<std::string> verify_checksums(const fs::path& directory) {
  i64 format_version = kFormatVersion;
  try {
    parse_json_file(directory / kChecksumsFileName, [&](const Json& json) {
      format_version = json.at("format");
      if (format_version != kFormatVersion) return;
      const std::vector<fs::path> files = list_files_recursively(directory);
      for (const auto& item : json.at("xxh3_128").items()) {
        if (std::ranges::count(files, directory / item.key()) == 0)
          throw_invalid_input("the file {} is missing", format_json_value(item.key()));
        if (item.value() != compute_file_checksum(directory / item.key()))
          throw_invalid_input("{} does not match its checksum", item.key());
      }
    });
  } catch (const Error& error) {
    return error.what();
  }
  check_format_version(directory, format_version);
  return std::nullopt;
}

}  // namespace kiln
