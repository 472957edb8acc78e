cmake_minimum_required(VERSION 3.22)
project(kiln VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
option(KILN_TESTS "Build the tests" ON)
option(KILN_UNITY_BUILD "Compile each source directory as one translation unit" ON)
option(KILN_FUZZ "Build only the fuzzers, with clang; tools/fuzz sets this" OFF)
set(KILN_SANITIZE "" CACHE STRING "Value of clang's -fsanitize; tools/sanitize sets this")

# Libraries. All are linked statically or are headers, so the executable needs only glibc.
find_package(nlohmann_json 3.10 REQUIRED)
find_package(fmt 8 REQUIRED)
find_package(CLI11 2 REQUIRED)
find_library(OPENBLAS_LIBRARY libopenblas.a PATH_SUFFIXES openblas-openmp REQUIRED)
find_path(OPENBLAS_INCLUDE cblas.h PATH_SUFFIXES openblas-openmp openblas REQUIRED)
find_library(XXHASH_LIBRARY libxxhash.a REQUIRED)
find_library(PCRE2_LIBRARY libpcre2-8.a REQUIRED)
find_library(ZLIB_LIBRARY libz.a REQUIRED)
find_library(ZSTD_LIBRARY libzstd.a REQUIRED)
find_library(CRYPTO_LIBRARY libcrypto.a REQUIRED)
find_path(CURL_INCLUDE curl/curl.h REQUIRED) # the library itself is loaded when a download needs it

# Generates <function_name>.cpp, which holds the files below `directory` that match the remaining arguments.
function(embed_files function_name directory)
  list(TRANSFORM ARGN PREPEND "${directory}/" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${patterns})
  add_custom_command(
    OUTPUT ${function_name}.cpp
    COMMAND ${CMAKE_COMMAND} -DFUNCTION=${function_name} -DDIRECTORY=${directory} "-DPATTERNS=${ARGN}"
            -DOUTPUT=${function_name}.cpp -P ${PROJECT_SOURCE_DIR}/embed/resources.cmake
    DEPENDS ${files} embed/resources.cmake
    VERBATIM)
  set_source_files_properties(${function_name}.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endfunction()
embed_files(get_embedded_kernels ${PROJECT_SOURCE_DIR}/kernels_src *.cu *.cuh *.h)
embed_files(get_embedded_presets ${PROJECT_SOURCE_DIR}/embed/presets *.json)
embed_files(get_embedded_corpus ${PROJECT_SOURCE_DIR}/embed/corpus *.txt)

# Compiles the sources of each directory of `target` as one translation unit, so that they share template
# instantiations. File-local names must therefore be unique within a directory.
function(enable_unity_build target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "get_embedded_")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH directory)
    cmake_path(RELATIVE_PATH directory BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${directory} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KILN_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
endfunction()

# Compile and link options of every target.
add_library(kiln_options INTERFACE)
target_include_directories(kiln_options INTERFACE host kernels_src)
# Only fmt's headers are used: host/base/fmt_library.cpp compiles the library once.
target_include_directories(kiln_options SYSTEM INTERFACE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(kiln_options INTERFACE KILN_VERSION="${PROJECT_VERSION}")
# kiln reads neither errno nor floating-point traps after math calls; without them, such loops can be vectorized.
target_compile_options(kiln_options INTERFACE -fopenmp -fno-math-errno -fno-trapping-math -Wall -Wextra
                                              -Wno-missing-field-initializers)
target_link_libraries(kiln_options INTERFACE nlohmann_json::nlohmann_json ${XXHASH_LIBRARY} ${PCRE2_LIBRARY}
                                             ${ZLIB_LIBRARY} ${ZSTD_LIBRARY} ${CRYPTO_LIBRARY} ${CMAKE_DL_LIBS} pthread)

file(GLOB fuzz_sources CONFIGURE_DEPENDS tests/fuzz/*.cpp)
if(KILN_FUZZ)
  file(GLOB_RECURSE parser_sources CONFIGURE_DEPENDS host/base/*.cpp host/hub/*.cpp host/formats/*.cpp
       host/tokenizer/*.cpp host/checkpoint/*.cpp host/data/*.cpp)
  add_library(kiln_parsers STATIC ${parser_sources} host/cli/command.cpp host/cli/option_equivalents.cpp
              host/cli/reference.cpp host/model/config.cpp
              host/kernel_tools/launch_arguments.cpp host/cuda/jit/cubin.cpp host/cuda/jit/sources.cpp
              host/cuda/jit/tunables.cpp host/distributed/rank_config.cpp get_embedded_kernels.cpp
              get_embedded_presets.cpp)
  target_include_directories(kiln_parsers PUBLIC tests)
  target_compile_options(kiln_parsers PUBLIC -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS
                                             -fsanitize=fuzzer-no-link,address)
  target_link_libraries(kiln_parsers PUBLIC kiln_options CLI11::CLI11 -fopenmp -fsanitize=fuzzer,address)
  foreach(source IN LISTS fuzz_sources)
    cmake_path(GET source STEM name)
    add_executable(fuzz_${name} ${source})
    target_link_libraries(fuzz_${name} PRIVATE kiln_parsers)
  endforeach()
  return()
endif()

# The build needs only CUDA's headers. tools/run passes the directory in which it found or installed them.
find_path(KILN_CUDA_INCLUDE cublasLt.h HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CONDA_PREFIX PATHS /usr/local/cuda /opt/cuda
          PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS host/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/host/cli/")
add_library(kiln_core STATIC ${core_sources} get_embedded_kernels.cpp get_embedded_presets.cpp
            get_embedded_corpus.cpp)
target_include_directories(kiln_core SYSTEM PUBLIC ${KILN_CUDA_INCLUDE} ${KILN_CUDA_INCLUDE}/cccl ${OPENBLAS_INCLUDE})
target_link_libraries(kiln_core PUBLIC kiln_options ${OPENBLAS_LIBRARY})
if(KILN_SANITIZE)
  target_compile_options(kiln_core PUBLIC -fsanitize=${KILN_SANITIZE} -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS
                                          -Wno-pass-failed) # instrumented loops do not vectorize
  target_link_options(kiln_core PUBLIC -fsanitize=${KILN_SANITIZE} -fopenmp)
else()
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.a
                  OUTPUT_VARIABLE OPENMP_LIBRARY OUTPUT_STRIP_TRAILING_WHITESPACE)
  target_link_libraries(kiln_core PUBLIC ${OPENMP_LIBRARY})
  target_link_options(kiln_core PUBLIC -static-libstdc++ -static-libgcc)
endif()
file(GLOB cpu_sources CONFIGURE_DEPENDS host/cpu/*.cpp)
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast"
                                                      SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(host/base/fmt_library.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
target_precompile_headers(kiln_core PRIVATE host/base/precompiled.hpp)
enable_unity_build(kiln_core)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS host/cli/*.cpp)
add_executable(kiln ${cli_sources})
target_link_libraries(kiln PRIVATE kiln_core CLI11::CLI11)
target_precompile_headers(kiln REUSE_FROM kiln_core)
enable_unity_build(kiln)
include(tools/packaging.cmake)

if(KILN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
