// Run-time skip conditions and scheduling attributes of test cases.
#pragma once

#include <doctest/doctest.h>

#include <set>
#include <string>

namespace kiln::test {

bool has_gpu();

/// Returns the resources that $KILN_REQUIRE lists. Throws if it lists anything other than "gpu" and "hub".
std::set<std::string> get_required_resources();

/// Returns `is_available`. If it is false, skips the current test case, or fails it if $KILN_REQUIRE lists `resource`.
bool check_resource(const std::string& resource, bool is_available);

inline bool check_gpu() { return check_resource("gpu", has_gpu()); }

/// Returns and clears the resource whose absence skipped the current test case. Empty if it was not skipped.
std::string take_missing_resource();

/// CTest gives a test case one thread, so that several run in parallel. With this decorator it gets every core.
inline doctest::test_suite use_all_cores() { return {"all_cores"}; }

/// Decorator for a test case that listens on a port that it cannot reserve. CTest runs one of those at a time.
inline doctest::test_suite use_default_port() { return {"default_port"}; }

}  // namespace kiln::test

#define KILN_DEFINE_CONDITIONAL_TEST_CASE(body_function, name, condition) \
  static void body_function();                                            \
  TEST_CASE(name) {                                                       \
    if (condition) body_function();                                       \
  }                                                                       \
  static void body_function()

/// Defines a test case that evaluates `condition`, an expression of check_resource() calls, before its body.
#define CONDITIONAL_TEST_CASE(name, condition) \
  KILN_DEFINE_CONDITIONAL_TEST_CASE(DOCTEST_ANONYMOUS(run_test_body_), name, condition)

#define GPU_TEST_CASE(name) CONDITIONAL_TEST_CASE("GPU: " name* kiln::test::use_all_cores(), kiln::test::check_gpu())
