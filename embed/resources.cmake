# Writes OUTPUT, a C++ file whose function FUNCTION returns every file below DIRECTORY that PATTERNS match.
# Run it with `cmake -P`. Editing a kernel rebuilds that one file and nothing else.

list(TRANSFORM PATTERNS PREPEND "${DIRECTORY}/")
file(GLOB_RECURSE paths RELATIVE "${DIRECTORY}" ${PATTERNS})

set(entries "")
foreach(path IN LISTS paths)
  file(READ "${DIRECTORY}/${path}" text)
  string(APPEND entries "{\"${path}\", R\"kiln_resource(${text})kiln_resource\"},\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"base/resources.hpp\"
std::span<const kiln::Resource> kiln::${FUNCTION}() {
  static const Resource table[] = {
${entries}};
  return table;
}
")
