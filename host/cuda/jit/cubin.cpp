#include "cuda/jit/cubin.hpp"

#include <elf.h>

#include "base/os/files.hpp"

namespace kiln::cuda {

std::optional<std::string_view> find_symbol(std::string_view cubin, std::string_view name) {
  const auto header = read_value<Elf64_Ehdr>(cubin, 0);
  const auto read_section_header = [&](size_t index) {
    return read_value<Elf64_Shdr>(cubin, header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr symbol_table = read_section_header(index);
    if (symbol_table.sh_type != SHT_SYMTAB) continue;
    for (size_t offset = 0; offset < symbol_table.sh_size; offset += sizeof(Elf64_Sym)) {
      const auto symbol = read_value<Elf64_Sym>(cubin, symbol_table.sh_offset + offset);
      const std::string_view name_start =
          cubin.substr(read_section_header(symbol_table.sh_link).sh_offset + symbol.st_name);
      if (name_start.substr(0, name_start.find('\0')) != name || symbol.st_shndx == SHN_UNDEF) continue;
      const Elf64_Shdr symbol_section = read_section_header(symbol.st_shndx);
      if (symbol_section.sh_type != SHT_NOBITS)
        return cubin.substr(symbol_section.sh_offset + symbol.st_value, symbol.st_size);
    }
  }
  return std::nullopt;
}

}  // namespace kiln::cuda
