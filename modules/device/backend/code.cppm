/// Kernels and libraries, as a device plugin implements them.
module;
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>
export module tenure.device:backend.code;

import tenure.tensor;
import :buffer;
import :command;
import :kernel;
import :signature;

export namespace tenure::backend {

/// What one kernel's code does, together with the functions that it calls.
struct KernelSurvey {
  std::string name{};
  /// Of the cubin or PTX that has this code.
  Format format = Format::cubin;
  int architecture = 0;
  /// It has a `griddepcontrol.wait`.
  bool waits = false;
  /// The symbols of the `__device__` and `__managed__` variables that it refers to, sorted.
  std::vector<std::string> variables{};
};

/// Surveys the kernels of a cubin, of PTX, or of each member of a run of fatbins, and sorts them by
/// name. With `only`, it surveys just that kernel. Compressed and damaged code is left out.
[[nodiscard]] std::vector<KernelSurvey> survey(std::span<const std::byte> bytes,
                                               std::string_view only = {});

}  // namespace tenure::backend

export namespace tenure::detail {

/// What this module knows of a library. Its kernels share it.
struct LibraryFacts {
  /// A variable that has been handed out.
  struct Global {
    MemoryRange memory;
    /// See `tracks`.
    bool tracked = false;
  };

  /// Whether the variable is mutable, and the surveys say which kernels use it.
  [[nodiscard]] bool tracks(const std::string& variable) const;

  // These are set before the first kernel or variable is handed out.

  /// Null for code that is linked into the program.
  Owner* library = nullptr;
  std::vector<backend::KernelSurvey> surveys;
  /// A kernel's parameters, by its symbol, if the source tells. It may run the compiler.
  std::function<std::optional<Signature>(const std::string&)> infer;
  /// Whether the source shows a variable, given by its symbol, to be const.
  std::function<bool(const std::string&)> is_const;

  std::mutex mutex;
  std::vector<Global> globals;
  std::atomic<bool> has_globals{false};
};

/// What this module knows of a kernel. Its typed forms share it. Nothing changes once the first
/// handle has been given out.
struct KernelFacts {
  /// Its name as the source has it, in quotes.
  std::shared_ptr<const std::string> title;
  /// Null if it is borrowed.
  std::shared_ptr<LibraryFacts> library{};
  /// Its code could be read, so `variables` is complete.
  bool surveyed = false;
  /// The mutable variables that its code refers to.
  std::vector<MemoryRange> variables{};
  /// The code that runs is known to have no `griddepcontrol.wait`.
  bool never_waits = false;
};

}  // namespace tenure::detail

export namespace tenure::backend {

/// What the bytes of compiled code say about themselves.
struct Image {
  struct Entry {
    std::string name{};
    /// Unknown if the image records parameters in a way that Tenure does not know.
    std::optional<std::size_t> parameters{};
  };

  Format format = Format::cubin;
  /// Of a cubin or PTX: 90 for sm_90. Otherwise zero.
  int architecture = 0;
  /// Of PTX: 90 for `.version 9.0`.
  int ptx_version = 0;
  /// The kernels of a cubin or PTX, sorted by name.
  std::vector<Entry> kernels{};
};

/// Throws `UsageError`, naming `operation`, if the bytes are cut short or of no known format.
[[nodiscard]] Image inspect(std::span<const std::byte> bytes, std::string_view operation);

class Kernel : public Owner {
 public:
  struct Description {
    std::string name{};
    void* function = nullptr;
    std::vector<std::size_t> parameter_sizes{};
    /// Where each begins when they are packed, and where the last one ends.
    std::vector<std::size_t> parameter_offsets{};
    std::size_t parameter_bytes = 0;
    std::int64_t max_block_threads = 0;
    /// Of the machine code that runs, and of the PTX that it was made from: 90 for sm_90.
    int architecture = 0;
    int ptx_architecture = 0;
    /// The parameters as `typed` has stated them, and as the source has them.
    std::optional<Signature> signature{};
    std::optional<Signature> inferred{};
    /// What launches are checked against: both of those together. Empty if there is neither.
    std::vector<Parameter> parameters{};
    /// The source contradicts the stated signature.
    bool misstated = false;
    /// A number for the loaded code that has it. Unlike a handle it is never reused. Without one,
    /// a batch launches the kernel directly.
    std::uint64_t code = 0;
    /// Left null, it is made with the kernel.
    std::shared_ptr<detail::KernelFacts> facts{};
  };

  Kernel(Kind kind, Handle&& origin, Device& device, Description description);

  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  [[nodiscard]] inline const Description& description() const noexcept { return description_; }
  void* native() override;

  // These two may be called only before the first handle is given out.

  /// Takes its parameters' types, its variables and whether it waits from its library.
  void learn(std::shared_ptr<detail::LibraryFacts> library);
  /// Takes `inferred` for what its source says, unless the parameters' sizes differ.
  void assume(Signature inferred);

  /// Called before a launch that asks for dynamic shared memory or a cluster.
  virtual void permit(const LaunchOptions& options) = 0;
  [[nodiscard]] virtual KernelAttributes attributes() = 0;
  [[nodiscard]] virtual int blocks_per_multiprocessor(int block_threads,
                                                      std::size_t shared_bytes) = 0;
  [[nodiscard]] virtual LaunchOptions full_occupancy(std::size_t shared_bytes) = 0;

 private:
  /// A variable of its code, by symbol. Empty if there is none.
  [[nodiscard]] virtual MemoryRange find_variable(const std::string& symbol);

  Device& device_;
  Description description_;
};

class Library : public Owner {
 public:
  virtual Ref<Kernel> kernel(const std::string& name) = 0;
  virtual std::vector<std::string> kernel_names() = 0;
  /// A buffer whose owner is this library.
  virtual Buffer global(const std::string& name) = 0;

 protected:
  Library(Kind kind, Handle&& origin);

 private:
  friend inline const std::shared_ptr<detail::LibraryFacts>& facts_of(Library& self) noexcept {
    return self.facts_;
  }

  const std::shared_ptr<detail::LibraryFacts> facts_ = std::make_shared<detail::LibraryFacts>();
};

}  // namespace tenure::backend
