#define DOCTEST_CONFIG_IMPLEMENT
#include <fmt/format.h>

#include <filesystem>
#include <optional>
#include <span>

#include "base/error.hpp"
#include "support/test_conditions.hpp"

namespace {

/// Ignores every event, so that a derived class overrides only those that it handles.
struct ReporterBase : doctest::IReporter {
  explicit ReporterBase(const doctest::ContextOptions& /*options*/) {}

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_start(const doctest::TestCaseData& /*test*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}
};

struct ResultCounts {
  int passed = 0, failed = 0, skipped = 0;
};

std::optional<ResultCounts> result_counts;  // empty if doctest only answers a query, such as --list-test-cases

/// Fills `result_counts` and prints each skipped test case, which doctest's own summary counts as passed.
struct ResultListener : ReporterBase {
  using ReporterBase::ReporterBase;

  void test_run_end(const doctest::TestRunStats& /*stats*/) override { result_counts = counts; }
  void test_case_start(const doctest::TestCaseData& test) override { test_name = test.m_name; }

  void test_case_end(const doctest::CurrentTestCaseStats& stats) override {
    const std::string missing_resource = kiln::test::take_missing_resource();
    if (!stats.testCaseSuccess) {
      ++counts.failed;
    } else if (missing_resource.empty()) {
      ++counts.passed;
    } else {
      ++counts.skipped;
      fmt::print("skipped (requires {}): {}\n", missing_resource, test_name);
    }
  }

  ResultCounts counts;
  std::string test_name;
};

/// With --list-test-cases, prints one call of a function in tests/discover_tests.cmake per test case.
struct CTestReporter : ReporterBase {
  using ReporterBase::ReporterBase;

  void report_query(const doctest::QueryData& query) override {
    for (const doctest::TestCaseData* test : std::span(query.data, query.num_data)) {
      fmt::print("add_test_case([==[{}]==] {} \"{}\")\n", test->m_name,
                 std::filesystem::path(test->m_file.c_str()).parent_path().filename().string(), test->m_test_suite);
    }
  }
};

}  // namespace

REGISTER_LISTENER("results", 1, ResultListener);
REGISTER_REPORTER("ctest", 1, CTestReporter);

int main(int argc, char** argv) try {
  kiln::test::get_required_resources();  // validates $KILN_REQUIRE before any test case runs
  const int exit_code = doctest::Context(argc, argv).run();
  if (result_counts)
    fmt::print("{} passed, {} failed, {} skipped\n", result_counts->passed, result_counts->failed,
               result_counts->skipped);
  return exit_code;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kiln_tests: %s\n", error.what());
  return kiln::Error::invalid_input;
}
