find_package(doctest 2.4 REQUIRED)
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/fuzz/[^/]*$")
add_executable(kiln_tests EXCLUDE_FROM_ALL ${test_sources})
set_target_properties(kiln_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(kiln_tests PRIVATE .)
target_link_libraries(kiln_tests PRIVATE kiln_core doctest::doctest)
target_precompile_headers(kiln_tests REUSE_FROM kiln_core)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
enable_unity_build(kiln_tests)
add_dependencies(kiln_tests kiln)

file(GENERATE OUTPUT register_tests.cmake CONTENT "
set(test_executable [==[$<TARGET_FILE:kiln_tests>]==])
set(source_directory [==[${PROJECT_SOURCE_DIR}]==])
include([==[${CMAKE_CURRENT_SOURCE_DIR}/discover_tests.cmake]==])
")
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/register_tests.cmake)

# Never built. It gives clang-tidy and editors a compile command for each fuzzer.
add_library(kiln_fuzz_sources OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
target_include_directories(kiln_fuzz_sources PRIVATE .)
target_link_libraries(kiln_fuzz_sources PRIVATE kiln_options)
