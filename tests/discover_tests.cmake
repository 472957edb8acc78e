# CTest includes this script on every run. It registers each test case of `test_executable` as one test, which runs in
# `source_directory`.

execute_process(COMMAND nproc OUTPUT_VARIABLE core_count OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# `suite` is empty, or set by a decorator in support/test_conditions.hpp.
function(add_test_case name directory suite)
  string(REPLACE "," "\\," filter "${name}")
  add_test("${name}" "${test_executable}" "--test-case=${filter}")

  set(labels ${directory})
  set(locks "")
  if(name MATCHES "^GPU[: ]")
    list(APPEND labels gpu)
    list(APPEND locks gpu)
  endif()
  if(name MATCHES "^(GPU and )?hub[: ]")
    list(APPEND labels hub)
  endif()
  if(suite STREQUAL "default_port")
    list(APPEND locks default_port)
  endif()

  # Idle OpenMP threads spin, so a test reserves a core for each of its threads. Tests that reserve every core start
  # first, while all cores are free.
  if(suite STREQUAL "all_cores")
    set_tests_properties("${name}" PROPERTIES PROCESSORS ${core_count} COST 1000)
  else()
    set_tests_properties("${name}" PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
  endif()

  set_tests_properties(
    "${name}"
    PROPERTIES WORKING_DIRECTORY "${source_directory}"
               LABELS "${labels}"
               RESOURCE_LOCK "${locks}"
               SKIP_REGULAR_EXPRESSION "\n0 passed, 0 failed, 1 skipped"
               FAIL_REGULAR_EXPRESSION "\n0 passed, 0 failed, 0 skipped") # the filter matched no test case
endfunction()

if(NOT EXISTS "${test_executable}")
  message(FATAL_ERROR "${test_executable} does not exist; build the target kiln_tests, or run tools/test")
endif()
execute_process(COMMAND "${test_executable}" --list-test-cases --reporters=ctest OUTPUT_VARIABLE registration_code
                COMMAND_ERROR_IS_FATAL ANY)
cmake_language(EVAL CODE "${registration_code}")
