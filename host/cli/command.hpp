// Parses a command line into option tables with CLI11. It is slow to compile, so only command.cpp includes it.
#pragma once

#include <memory>

#include "base/option_table.hpp"

namespace CLI {
class App;
}

namespace kiln::cli {

/// A command or subcommand with its options and its action.
class Command : public OptionTable {
 public:
  /// `examples` contains one command line per line. The help test runs each of them.
  Command(std::string name, std::string description, std::string examples = {});

  Command& add_subcommand(const std::string& name, const std::string& description, const std::string& examples = {});

  /// Adds --config, which reads this command's other options from a JSON file.
  void add_config_option();

  /// Creates a default-constructed `Options` object that lives as long as this command.
  template <class Options>
  Options& create_options() {
    return *static_cast<Options*>(owned_options_.emplace_back(std::make_shared<Options>()).get());
  }

  void set_action(std::function<void()> action) { action_ = std::move(action); }

  /// Parses the arguments and runs the action of the selected subcommand.
  void parse_and_run(int argc, const char* const* argv);

  /// Returns the name preceded by those of the parent commands, such as "kiln kernels check".
  [[nodiscard]] std::string get_full_name() const { return parent_name_.empty() ? name_ : parent_name_ + ' ' + name_; }
  [[nodiscard]] const std::string& get_description() const { return description_; }
  [[nodiscard]] const std::string& get_examples() const { return examples_; }
  [[nodiscard]] const std::list<Command>& get_subcommands() const { return subcommands_; }

 private:
  void configure_parser(CLI::App& app) const;
  void dispatch(const CLI::App& app, const std::vector<std::string>& arguments);
  void reject_missing_values(const std::vector<std::string>& arguments) const;
  void reject_unknown_arguments(const CLI::App& app) const;
  [[nodiscard]] std::string format_option_hint(const std::string& name, bool is_config_key) const;
  void apply_config();

  std::string name_, parent_name_, description_, examples_;
  std::list<Command> subcommands_;
  std::vector<std::shared_ptr<void>> owned_options_;
  std::function<void()> action_;
  fs::path config_path_;
};

}  // namespace kiln::cli
