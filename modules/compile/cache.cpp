/// The compile cache, in memory and on disk. A key covers the compiler, the inputs and the options.
/// An entry lists the files that its result depends on, and is a hit only while all of them are
/// unchanged.
module;
#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <ctime>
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

constexpr std::size_t hash_length = 32;
constexpr std::string_view extension = ".entry";

/// The name of a file whose length is the number of disk blocks in use. Appending to it is atomic,
/// and avoids listing the folder at each write.
constexpr const char* tally = "blocks";
constexpr std::size_t block = 4096;

std::size_t blocks(std::size_t bytes) { return (bytes + block - 1) / block; }

std::string file_name(const std::string& key) { return key + std::string(extension); }

std::string checksum(const std::string& key, std::string_view contents) {
  return hash(key + hash(contents));
}

/// The entries on disk. Any number of processes share them, with no lock.
///
/// An entry is a file named after its key, and is put in place atomically by a rename. It starts
/// with a checksum of its key and contents, so a damaged entry is a miss and no write needs an
/// fsync.
class Store {
 public:
  /// Unless `create` is set, a folder that does not exist yet is treated as empty.
  Store(const CacheOptions& options, bool create);

  [[nodiscard]] std::optional<std::string> get(const std::string& key) const;
  void put(const std::string& key, std::string_view contents) const;
  void measure(CacheStatistics& statistics) const;
  void clear() const;

 private:
  /// An entry, or the temporary file that a killed process left behind.
  struct Item {
    std::string name;
    std::size_t bytes;
    std::int64_t used_at;
  };

  [[nodiscard]] int open_folder(const CacheOptions& options, bool create);
  [[nodiscard]] std::vector<Item> list() const;
  void make_room(std::size_t bytes) const;

  std::string path_;
  std::size_t limit_;
  std::string problem_;
  Descriptor folder_;
};

Store::Store(const CacheOptions& options, bool create)
    : path_(options.folder + "/code"),
      limit_(options.disk_bytes),
      folder_(open_folder(options, create)) {}

int Store::open_folder(const CacheOptions& options, bool create) {
  if (options.folder.empty()) {
    problem_ = "there is no home folder; set TENURE_CACHE_DIR";
    return -1;
  }
  constexpr int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
  int folder = open(path_.c_str(), flags);
  if (folder < 0 && errno == ENOENT) {
    if (!create) return -1;
    for (std::size_t end = 0; end != std::string::npos;) {
      end = path_.find('/', end + 1);
      mkdir(path_.substr(0, end).c_str(), S_IRWXU);
    }
    folder = open(path_.c_str(), flags);
  }
  struct stat status{};
  if (folder < 0) {
    problem_ = text("{}: {}; set TENURE_CACHE_DIR to another folder", path_, last_error());
  } else if (fstat(folder, &status) != 0 || status.st_uid != geteuid() ||
             (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    // Anyone who can write to the folder could choose the code that this process runs.
    problem_ =
        text("{} is not private; you must own that folder, and its mode should be 700", path_);
    close(folder);
    return -1;
  }
  return folder;
}

std::optional<std::string> Store::get(const std::string& key) const {
  if (!folder_) return {};
  const Descriptor file(
      openat(folder_.get(), file_name(key).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  std::optional<std::string> bytes = file.read_all();
  if (!bytes || bytes->size() < hash_length ||
      !bytes->starts_with(checksum(key, std::string_view(*bytes).substr(hash_length)))) {
    return {};
  }
  constexpr std::time_t minute = 60;
  if (struct stat status{};
      fstat(file.get(), &status) == 0 && status.st_mtim.tv_sec + minute < std::time(nullptr)) {
    futimens(file.get(), nullptr);
  }
  bytes->erase(0, hash_length);
  return bytes;
}

void Store::put(const std::string& key, std::string_view contents) const {
  const std::size_t bytes = hash_length + contents.size();
  if (!folder_ || blocks(bytes) > limit_ / block) return;
  make_room(bytes);
  (void)replace_file(folder_.get(), file_name(key), checksum(key, contents).append(contents),
                     S_IRUSR | S_IWUSR);
}

void Store::make_room(std::size_t bytes) const {
  const Descriptor file(
      openat(folder_.get(), tally, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status{};
  if (file.write_all(std::string(blocks(bytes), '\0')) && fstat(file.get(), &status) == 0) {
    const auto counted = static_cast<std::size_t>(status.st_size);
    // A tally that counts only this entry may replace a deleted one, so it is not trusted.
    if (counted > blocks(bytes) && counted <= limit_ / block) return;
  }
  std::vector<Item> items = list();
  std::ranges::sort(items, {}, &Item::used_at);
  std::size_t used = blocks(bytes);
  for (const Item& item : items) used += blocks(item.bytes);
  // Evict to well below the limit, so that the folder is rarely listed.
  const std::size_t goal = limit_ / block - limit_ / block / 8;
  for (const Item& item : items) {
    if (used <= goal) break;
    if (unlinkat(folder_.get(), item.name.c_str(), 0) == 0 || errno == ENOENT) {
      used -= blocks(item.bytes);
    }
  }
  [[maybe_unused]] const int ignored = ftruncate(file.get(), static_cast<off_t>(used));
}

std::vector<Store::Item> Store::list() const {
  std::vector<Item> items;
  if (!folder_) return items;
  const auto finish = [](DIR* listing) { closedir(listing); };
  const std::unique_ptr<DIR, decltype(finish)> listing(opendir(path_.c_str()), finish);
  while (const dirent* found = listing ? readdir(listing.get()) : nullptr) {
    const std::string_view name = found->d_name;
    struct stat status{};
    if (name.find(extension) == hash_length &&
        fstatat(folder_.get(), found->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
      items.push_back({std::string(name), static_cast<std::size_t>(status.st_size),
                       status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec});
    }
  }
  return items;
}

void Store::measure(CacheStatistics& statistics) const {
  statistics.problem = problem_;
  if (folder_ && faccessat(folder_.get(), ".", W_OK, 0) != 0) {
    statistics.problem =
        text("{} cannot be written; set TENURE_CACHE_DIR to another folder", path_);
  }
  for (const Item& item : list()) {
    if (item.name.ends_with(extension)) ++statistics.entries;
    statistics.bytes += item.bytes;
  }
}

void Store::clear() const {
  if (!problem_.empty()) throw Error(text("clear the cache: {}", problem_));
  for (const Item& item : list()) {
    if (unlinkat(folder_.get(), item.name.c_str(), 0) != 0 && errno != ENOENT) {
      throw Error(text("clear the cache: {}/{}: {}; check the folder's permissions", path_,
                       item.name, last_error()));
    }
  }
  if (folder_) unlinkat(folder_.get(), tally, 0);
}

/// The version of the entries' layout; change it whenever the layout changes. It is part of every
/// key, so entries of another layout are never opened.
constexpr std::string_view layout = "tenure cache 3";

/// Serialises fields. Each is preceded by its length, so different lists give different bytes.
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
  // This binding fails to compile when an option is added, so that the key cannot miss one.
  // `early_start` is not in the key: it affects a compiler only through the PTX in its input.
  const auto& [target, format, relocatable, names, defines, include_paths, headers, standard,
               precompile_headers, debug, line_info, optimize, fast_math, fma, max_registers,
               early_start, flags, cache] = options;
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
  // Debug information holds absolute paths, so the working directory is part of the key. Any flag
  // might turn debug information on.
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

/// Returns nothing if the entry is stale or malformed.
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
    if (!support::is_on("TENURE_CACHE", true)) options.enabled = false;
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

  detail::Mutex<detail::Lock::leaf> mutex_;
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
