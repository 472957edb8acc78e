# The contents of `cmake --install` and CPack: the executable, its manual and license, and its libraries' notices.
include(GNUInstallDirs)
install(TARGETS kiln)
install(FILES LICENSE README.md CHANGELOG.md CONTRIBUTING.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

# The notices come from the Debian packages that were linked.
string(REGEX MATCH "^[0-9]+" gcc_major ${CMAKE_CXX_COMPILER_VERSION})
foreach(package nlohmann-json3-dev libfmt-dev libcli11-dev libopenblas-openmp-dev libxxhash-dev libpcre2-dev zlib1g-dev
        libzstd-dev libssl-dev gcc-${gcc_major}-base)
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  install(FILES ${notice} DESTINATION ${CMAKE_INSTALL_DOCDIR}/notices RENAME ${package}.txt)
endforeach()
# Full texts that those notices only point to: OpenSSL's and NVTX's license, and the base of GCC's runtime exception.
install(FILES /usr/share/common-licenses/Apache-2.0 /usr/share/common-licenses/GPL-3
        DESTINATION ${CMAKE_INSTALL_DOCDIR}/notices)
file(READ ${KILN_CUDA_INCLUDE}/nvtx3/nvToolsExt.h nvtx_header)
string(FIND "${nvtx_header}" "*/" end_of_notice)
string(SUBSTRING "${nvtx_header}" 0 ${end_of_notice} nvtx_notice)
file(WRITE ${PROJECT_BINARY_DIR}/nvtx.txt "${nvtx_notice}*/\n")
install(FILES ${PROJECT_BINARY_DIR}/nvtx.txt DESTINATION ${CMAKE_INSTALL_DOCDIR}/notices)

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The kiln authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Train and sample GPT-2 models, on CUDA kernels compiled at start-up")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE glibc)
string(REGEX MATCH "[0-9.]+" glibc "${glibc}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= ${glibc})")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libcurl4 | libcurl4t64, ca-certificates")
include(CPack)
