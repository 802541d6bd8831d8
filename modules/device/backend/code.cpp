module;
#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/source_name.hpp"
module tenure.device;

namespace tenure {

bool detail::LibraryFacts::tracks(const std::string& variable) const {
  const auto refers = [&](const backend::KernelSurvey& kernel) {
    return std::ranges::binary_search(kernel.variables, variable);
  };
  return std::ranges::any_of(surveys, refers) && !(is_const && is_const(variable));
}

backend::Kernel::Kernel(Kind kind, Handle&& origin, Device& device, Description description)
    : Owner(kind, std::move(origin)), device_(device), description_(std::move(description)) {
  if (description_.facts) return;
  constexpr int first_with_wait = 90;
  description_.facts = std::make_shared<detail::KernelFacts>(detail::KernelFacts{
      .title = std::make_shared<std::string>("'" + support::source_name(description_.name) + "'"),
      .never_waits = description_.ptx_architecture < first_with_wait});
}

void* backend::Kernel::native() { return description_.function; }

MemoryRange backend::Kernel::find_variable(const std::string& /*symbol*/) { return {}; }

void backend::Kernel::learn(std::shared_ptr<detail::LibraryFacts> library) {
  detail::KernelFacts& facts = *description_.facts;
  // In a fatbin the code that runs may be compressed. Its variables are then taken from the others.
  std::set<std::string> variables;
  for (const KernelSurvey& code :
       std::ranges::equal_range(library->surveys, description_.name, {}, &KernelSurvey::name)) {
    const int running =
        code.format == Format::ptx ? description_.ptx_architecture : description_.architecture;
    facts.never_waits |= code.architecture == running && !code.waits;
    facts.surveyed = true;
    variables.insert(code.variables.begin(), code.variables.end());
  }
  for (const std::string& symbol : variables) {
    const MemoryRange memory = library->tracks(symbol) ? find_variable(symbol) : MemoryRange();
    if (memory.bytes != 0) facts.variables.push_back(memory);
  }
  if (std::optional<Signature> inferred =
          library->infer ? library->infer(description_.name) : std::nullopt) {
    assume(std::move(*inferred));
  }
  facts.library = std::move(library);
}

void backend::Kernel::assume(Signature inferred) {
  const std::vector<std::size_t>& sizes = description_.parameter_sizes;
  if (inferred.size() != sizes.size()) return;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (inferred[index].size != sizes[index]) return;
  }
  description_.inferred = std::move(inferred);
  detail::merge_signatures(description_);
}

backend::Library::Library(Kind kind, Handle&& origin) : Owner(kind, std::move(origin)) {
  facts_->library = this;
}

}  // namespace tenure
