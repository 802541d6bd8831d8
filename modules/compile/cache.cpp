/// A key covers the compiler, the inputs and the options. An entry lists the files that its result
/// depends on, and is a hit only while all of them are unchanged.
module;
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"
module tenure.compile;

import :internal;

namespace tenure {
namespace {

/// Part of every key, so entries of another layout are never even opened. Change it with them.
constexpr std::string_view layout = "tenure cache 3";

/// Each field has its length, so no two lists of fields give the same bytes.
struct Writer {
  void number(std::uint64_t value) { bytes.append(reinterpret_cast<char*>(&value), sizeof value); }
  void field(std::string_view value) {
    number(value.size());
    bytes += value;
  }

  std::string bytes;
};

struct Reader {
  std::string_view take(std::uint64_t length) {
    intact = intact && length <= rest.size();
    const std::string_view taken = rest.substr(0, length);
    rest.remove_prefix(taken.size());
    return taken;
  }
  std::uint64_t number() {
    std::uint64_t value = 0;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::string field() { return std::string(take(number())); }

  std::string_view rest;
  bool intact = true;
};

std::string key_of(backend::Compiler& compiler, std::span<const backend::CompilerInput> inputs,
                   const CompileOptions& options) {
  // A new option does not compile until it is named here.
  const auto& [target, format, relocatable, names, defines, include_paths, headers, standard,
               precompile_headers, debug, line_info, optimize, fast_math, fma, max_registers, flags,
               cache] = options;
  Writer key;
  key.field(layout);
  key.field(compiler.identity());
  key.field(target.architecture);
  key.field(standard);
  key.number(static_cast<std::uint64_t>(format));
  key.number(max_registers);
  for (const bool on : {relocatable, debug, line_info, optimize.value_or(!debug), fast_math, fma}) {
    key.number(on ? 1 : 0);
  }
  for (const Strings* list : {&names, &defines, &include_paths, &flags}) {
    key.number(list->size());
    for (const std::string& item : *list) key.field(item);
  }
  key.number(headers.size());
  for (const Header& header : headers) {
    key.field(header.name);
    key.field(header.text);
  }
  key.number(inputs.size());
  for (const backend::CompilerInput& input : inputs) {
    key.field(input.name);
    key.field(hash(input.bytes));
  }
  // Debug information holds absolute paths, and a flag may ask for it.
  if (std::array<char, PATH_MAX> folder;
      (debug || line_info || !flags.empty()) && getcwd(folder.data(), folder.size()) != nullptr) {
    key.field(folder.data());
  }
  return hash(key.bytes);
}

std::string encode(const std::vector<WatchedFile>& files, const backend::CompilerOutput& output) {
  Writer entry;
  entry.number(files.size());
  for (const WatchedFile& file : files) {
    entry.field(file.path);
    entry.field(file.hash);
    entry.field(file.stamp);
  }
  entry.field(output.bytes);
  entry.field(output.log);
  entry.field(output.files);
  entry.field(output.types);
  for (const auto& [name, symbol] : output.symbols) {
    entry.field(name);
    entry.field(symbol);
  }
  return std::move(entry.bytes);
}

/// Empty if it is stale.
std::optional<backend::CompilerOutput> decode(std::string_view bytes) {
  Reader entry{.rest = bytes};
  for (std::uint64_t left = entry.number(); left != 0; --left) {
    const WatchedFile file{.path = entry.field(), .hash = entry.field(), .stamp = entry.field()};
    if (!entry.intact || !file.unchanged()) return {};
  }
  backend::CompilerOutput output{
      .bytes = entry.field(), .log = entry.field(), .files = entry.field(), .types = entry.field()};
  while (!entry.rest.empty()) {
    std::string name = entry.field();
    output.symbols[std::move(name)] = entry.field();
  }
  if (!entry.intact) return {};
  return output;
}

std::string default_folder() {
  if (std::string chosen = support::environment("TENURE_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string base = support::environment("XDG_CACHE_HOME"); base.starts_with('/')) {
    return base + "/tenure";
  }
  const std::string home = support::environment("HOME");
  return home.starts_with('/') ? home + "/.cache/tenure" : "";
}

class Cache {
 public:
  using Entry = std::shared_ptr<const std::string>;

  static Cache& instance() {
    static auto* const cache = new Cache;
    return *cache;
  }

  CacheOptions options() {
    const std::scoped_lock lock(mutex_);
    return options_;
  }

  void configure(CacheOptions options) {
    if (options.folder.empty()) options.folder = default_folder();
    const std::string setting = support::environment("TENURE_CACHE");
    if (setting == "0" || setting == "off") options.enabled = false;
    const std::scoped_lock lock(mutex_);
    options_ = std::move(options);
    shrink_to(0);
  }

  Entry recall(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return {};
    by_age_.splice(by_age_.end(), by_age_, found->second);
    return found->second->second;
  }

  void remember(const std::string& key, std::string entry) {
    const std::scoped_lock lock(mutex_);
    if (const auto old = by_key_.find(key); old != by_key_.end()) erase(old->second);
    if (entry.size() > options_.memory_bytes) return;
    shrink_to(options_.memory_bytes - entry.size());
    const auto added =
        by_age_.emplace(by_age_.end(), key, std::make_shared<const std::string>(std::move(entry)));
    bytes_ += added->second->size();
    by_key_[key] = added;
  }

  void forget_all() {
    const std::scoped_lock lock(mutex_);
    shrink_to(0);
  }

  std::atomic<std::uint64_t> memory_hits{0};
  std::atomic<std::uint64_t> disk_hits{0};
  std::atomic<std::uint64_t> misses{0};
  std::atomic<std::uint64_t> uncacheable{0};

 private:
  using List = std::list<std::pair<std::string, Entry>>;

  Cache() { configure({}); }

  void erase(List::iterator item) {
    bytes_ -= item->second->size();
    by_key_.erase(item->first);
    by_age_.erase(item);
  }

  void shrink_to(std::size_t bytes) {
    while (bytes_ > bytes) erase(by_age_.begin());
  }

  std::mutex mutex_;
  CacheOptions options_;
  List by_age_;
  std::map<std::string, List::iterator> by_key_;
  std::size_t bytes_ = 0;
};

}  // namespace

backend::CompilerOutput run_cached(backend::Compiler& compiler,
                                   std::span<const backend::CompilerInput> inputs,
                                   const CompileOptions& options, Job job) {
  Cache& cache = Cache::instance();
  const CacheOptions settings = cache.options();
  Watch watch;
  const auto run = [&](const CompileOptions& chosen) {
    return job != nullptr ? job(compiler, inputs, chosen, watch)
                          : compiler.run(inputs, chosen, watch);
  };
  if (!options.cache || !settings.enabled) {
    CompileOptions uncached = options;
    uncached.cache = false;
    return run(uncached);
  }

  const std::string key = key_of(compiler, inputs, options);
  if (const Cache::Entry entry = cache.recall(key)) {
    if (std::optional<backend::CompilerOutput> output = decode(*entry)) {
      ++cache.memory_hits;
      return std::move(*output);
    }
  }
  const bool on_disk = settings.disk_bytes != 0;
  if (std::optional<std::string> entry = on_disk ? Store(settings, false).get(key) : std::nullopt) {
    if (std::optional<backend::CompilerOutput> output = decode(*entry)) {
      ++cache.disk_hits;
      cache.remember(key, std::move(*entry));
      return std::move(*output);
    }
  }

  ++cache.misses;
  backend::CompilerOutput output = run(options);
  if (const std::optional<std::vector<WatchedFile>> files = watch.finish()) {
    Writer read;
    for (const WatchedFile& file : *files) read.field(file.path + '\0' + file.hash);
    output.files = hash(read.bytes);
    std::string entry = encode(*files, output);
    if (on_disk) Store(settings, true).put(key, entry);
    cache.remember(key, std::move(entry));
  } else {
    ++cache.uncacheable;
  }
  return output;
}

CacheOptions cache_options() { return Cache::instance().options(); }

void set_cache_options(CacheOptions options) {
  refuse_nul(options.folder, "set the cache's options: folder");
  Cache::instance().configure(std::move(options));
}

CacheStatistics cache_statistics() {
  Cache& cache = Cache::instance();
  CacheStatistics statistics{.memory_hits = cache.memory_hits,
                             .disk_hits = cache.disk_hits,
                             .misses = cache.misses,
                             .uncacheable = cache.uncacheable};
  Store(cache.options(), false).measure(statistics);
  return statistics;
}

void clear_cache() {
  Cache::instance().forget_all();
  Store(cache_options(), false).clear();
}

}  // namespace tenure
