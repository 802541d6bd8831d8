/// Kernels' parameter types. The compile that makes the code also answers for the kernels that the
/// source's text and the option `names` show. Any other kernel takes a second pass, when it is
/// used.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/compile/declarations.hpp"
#include "modules/support/source_name.hpp"
module tenure.compile;

import :internal;

namespace tenure {
namespace {

Probe probe_for(std::string_view source, const CompileOptions& options) {
  support::Declarations guessed;
  support::guess_declarations(source, guessed);
  for (const Header& header : options.headers) support::guess_declarations(header.text, guessed);
  Probe probe;
  std::set<std::string_view> listed;
  for (const std::string& expression : options.names) {
    probe.ask(expression, expression, Probe::Subject::kernel);
    for (const std::string_view word : support::tokens_of(expression)) listed.insert(word);
  }
  const auto ask = [&](std::string_view name, Probe::Subject subject) {
    // Its stand-in would make an expression that has the same word ambiguous.
    if (!listed.contains(name.substr(name.rfind(':') + 1)))
      probe.ask_of_name(std::string(name), subject);
  };
  for (const std::string& name : guessed.kernels) ask(name, Probe::Subject::kernel);
  for (const std::string& name : guessed.constants) {
    if (!guessed.kernels.contains(name)) ask(name, Probe::Subject::variable);
  }
  return probe;
}

/// A second pass. Empty if it fails.
std::optional<std::string> ask_again(const CudaSource& source, const std::set<std::string>& names) {
  Probe probe;
  for (const std::string& name : names) {
    name.find('<') == std::string::npos ? probe.ask_of_name(name, Probe::Subject::kernel)
                                        : probe.ask(name, name, Probe::Subject::kernel);
  }
  CompileOptions options = source.options;
  options.names.clear();
  options.flags.emplace_back(backend::syntax_only);
  const std::string probed = probe.add_to(source.text, options);
  try {
    backend::CompilerOutput output = run_cuda_compiler(source.name, probed, options);
    // If a header has changed since, the answer is of other code.
    if (!source.files.empty() && !output.files.empty() && output.files != source.files) return "";
    probe.take_answers(output);
    return std::move(output.types);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

std::string name_in_source(const std::string& symbol) {
  std::string name = support::source_name(symbol);
  // The compiler wraps what has internal linkage in a namespace of its own.
  if (name.starts_with("_INTERNAL_") && name.find("::") != std::string::npos)
    name.erase(0, name.find("::") + 2);
  return name;
}

backend::CompilerOutput compile_with_types(backend::Compiler& compiler,
                                           std::span<const backend::CompilerInput> inputs,
                                           const CompileOptions& options, Watch& watch) {
  const Probe probe = probe_for(inputs[0].bytes, options);
  CompileOptions asking = options;
  const std::string probed = probe.add_to(inputs[0].bytes, asking);
  std::string types;
  try {
    backend::CompilerOutput output =
        compiler.run(std::array{backend::CompilerInput{inputs[0].name, probed}}, asking, watch);
    probe.take_answers(output);
    if (!Probe::appears_in(output.log)) return output;
    types = std::move(output.types);
  } catch (const CompileError& error) {
    if (!Probe::appears_in(error.what())) throw;
  }
  // The probe must change neither the outcome nor the log.
  watch = Watch();
  backend::CompilerOutput output = compiler.run(inputs, options, watch);
  output.types = std::move(types);
  return output;
}

Types::Types(std::string known, CudaSources sources, const std::vector<std::string>& kernels)
    : sources_(std::move(sources)), known_(std::move(known)) {
  std::set<std::string> ambiguous;
  for (const std::string& symbol : kernels) {
    const std::string name = name_in_source(symbol);
    // Overloads share a name, and a kernel in an unnamed namespace has none.
    if (!nameable_.insert(name).second || name.find("(anonymous") != std::string::npos)
      ambiguous.insert(name);
  }
  for (const std::string& name : ambiguous) nameable_.erase(name);
}

std::optional<Signature> Types::of_kernel(const std::string& symbol) {
  const std::string name = name_in_source(symbol);
  if (!nameable_.contains(name)) return {};
  const std::scoped_lock lock(mutex_);
  if (!Probe::find(known_, name)) complete(name);
  return Probe::find(known_, name);
}

bool Types::is_const(const std::string& variable) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Signature> address = Probe::find(known_, name_in_source(variable));
  return address && address->size() == 1 && !(*address)[0].writes;
}

std::string Types::all() {
  const std::scoped_lock lock(mutex_);
  for (const std::string& name : nameable_) {
    if (!asked_for_all_ && !Probe::find(known_, name)) complete(name);
  }
  return known_;
}

void Types::complete(const std::string& name) {
  if (asked_.contains(name)) return;
  std::set<std::string> wanted{name};
  // One pass can answer for all the missing kernels, but fails if any of them cannot be spelt.
  if (!std::exchange(asked_for_all_, true)) {
    for (const std::string& each : nameable_) {
      if (!Probe::find(known_, each)) wanted.insert(each);
    }
  }
  bool failed = false;
  for (const std::shared_ptr<const CudaSource>& source : sources_) {
    std::optional<std::string> answers = ask_again(*source, wanted);
    failed |= !answers;
    if (!answers && wanted.size() > 1) answers = ask_again(*source, {name});
    known_ += answers.value_or("");
  }
  asked_.insert(name);
  if (!failed) asked_.merge(wanted);
}

}  // namespace tenure
