#pragma once

#include "data/multiple_choice.hpp"
#include "fuzz/fuzz.hpp"

namespace kiln::test {

/// Checks the invariants that multiple-choice evaluation relies on.
inline void require_valid_examples(const std::vector<MultipleChoiceExample>& examples) {
  for (const MultipleChoiceExample& example : examples) {
    require(!example.context.empty() && example.label >= 0 && example.label < std::ssize(example.endings));
    for (const std::vector<i32>& ending : example.endings) require(!ending.empty());
  }
}

}  // namespace kiln::test
