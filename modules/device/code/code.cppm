/// Kernels and libraries, as a device plugin implements them.
module;
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>
export module tenure.device:code;

import tenure.tensor;
import :arguments;
import :buffer;
import :command;
import :signature;

export namespace tenure {

/// The format of compiled code. All are NVIDIA's own, as nvcc writes them.
enum class Format : std::uint8_t {
  /// Machine code for one architecture.
  cubin,
  /// Assembly text, which the driver compiles as it loads it.
  ptx,
  /// Input for link-time optimisation.
  ltoir,
  /// Cubins, PTX or LTO-IR for several architectures, in one file.
  fatbin,
  /// A host object file with device code inside, to be linked.
  object,
  /// A static library of host object files with device code.
  archive,
};

/// The resources that a compiled kernel uses. `Kernel::attributes` returns them.
struct KernelAttributes {
  /// The number of registers that each thread uses.
  int registers = 0;
  /// The local memory of each thread: its stack and its spilled registers.
  std::size_t local_bytes = 0;
  /// The static shared memory of each block, which does not include `LaunchOptions::shared_bytes`.
  std::size_t static_shared_bytes = 0;
  /// The size of the `__constant__` memory that the kernel needs.
  std::size_t constant_bytes = 0;
  /// The most threads that a block of this kernel can have on its device.
  int max_block_threads = 0;
  /// The architecture of the machine code: 90 for sm_90.
  int architecture = 0;
};

}  // namespace tenure

export namespace tenure::backend {

/// What one kernel's code does, together with the functions that it calls.
struct KernelSurvey {
  std::string name{};
  /// The format and architecture of the cubin or PTX that has this code.
  Format format = Format::cubin;
  int architecture = 0;
  /// The code has a `griddepcontrol.wait`.
  bool waits = false;
  /// The code has been through `with_early_start`.
  bool starts_early = false;
  /// The symbols of the `__device__` and `__managed__` variables that the code uses, sorted.
  std::vector<std::string> variables{};
  /// The symbols of the `__constant__` variables that the code may read. For a cubin, that is all
  /// of its constants.
  std::vector<std::string> constants{};
  /// The code plainly reads a `__constant__` variable. A read through a pointer leaves no sign.
  bool reads_constants = false;
};

/// Surveys the kernels of a cubin, of PTX, or of each member of consecutive fatbins, and sorts them
/// by name. With `only`, it surveys just that kernel. Compressed and damaged code is left out.
///
/// The survey reads the code as it is loaded, and needs no source, so it also serves nvcc's code.
[[nodiscard]] std::vector<KernelSurvey> survey(std::span<const std::byte> bytes,
                                               std::string_view only = {});

/// Rewrites PTX so that each kernel first lets the next one start, and then waits for the previous
/// one. Kernels for which that would be unsafe, and PTX for a GPU before sm_90, stay as they are.
[[nodiscard]] std::string with_early_start(std::string_view ptx);

/// Facts from a library's source, if Tenure has compiled it. Kernels and variables are named by
/// their symbols.
class SourceInfo {
 public:
  virtual ~SourceInfo() = default;
  /// Returns the kernel's parameters, or nothing if the source does not show them. This may run the
  /// compiler.
  [[nodiscard]] virtual std::optional<Signature> signature_of(const std::string& kernel) = 0;
  [[nodiscard]] virtual bool is_const(const std::string& variable) = 0;
};

/// What Tenure knows of one library's code. The library's kernels share it.
class CodeInfo {
 public:
  /// A variable whose buffer the user has been given.
  struct Global {
    MemoryRange memory;
    /// See `tracks`.
    bool tracked = false;
  };

  /// `library` is null for code that is linked into the program.
  CodeInfo(Owner* library, std::vector<KernelSurvey> surveys);

  /// Call this before the first kernel or variable is handed out.
  void set_source(std::shared_ptr<SourceInfo> source) noexcept;
  [[nodiscard]] inline SourceInfo* source() const noexcept { return source_.get(); }
  [[nodiscard]] inline Owner* library() const noexcept { return library_; }
  /// Returns one survey for each cubin or PTX that has the kernel.
  [[nodiscard]] std::span<const KernelSurvey> surveys_of(const std::string& kernel) const;
  /// Whether the variable is mutable, and the surveys say which kernels use it.
  [[nodiscard]] bool tracks(const std::string& variable) const;

  void add_global(const std::string& variable, MemoryRange memory);
  [[nodiscard]] inline bool has_globals() const noexcept { return has_globals_; }
  [[nodiscard]] std::vector<Global> globals() const;

 private:
  Owner* const library_;
  const std::vector<KernelSurvey> surveys_;
  std::shared_ptr<SourceInfo> source_;

  mutable detail::Mutex<detail::Lock::leaf> mutex_;
  std::vector<Global> globals_;
  std::atomic<bool> has_globals_{false};
};

/// The format, architecture and kernels that are recorded in compiled code.
struct Image {
  struct Entry {
    std::string name{};
    /// The number of parameters. Empty if the image records them in a way that Tenure does not
    /// know.
    std::optional<std::size_t> parameters{};
  };

  Format format = Format::cubin;
  /// 90 for a cubin or PTX for sm_90. Zero for other formats.
  int architecture = 0;
  /// 90 for PTX with `.version 9.0`.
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
    /// Where each parameter begins when they are packed, and where the last one ends.
    std::vector<std::size_t> parameter_offsets{};
    std::size_t parameter_bytes = 0;
    std::int64_t max_block_threads = 0;
    /// The architectures of the machine code that runs and of the PTX behind it: 90 for sm_90.
    int architecture = 0;
    int ptx_architecture = 0;
    /// The parameters as `typed` has stated them, and as the source has them.
    std::optional<Signature> signature{};
    std::optional<Signature> inferred{};
    /// What launches are checked against: both signatures together. Empty if there is neither.
    std::vector<Parameter> parameters{};
    /// The source contradicts the stated signature.
    bool misstated = false;
    /// Identifies the loaded code that has the kernel. Unlike a native handle, this number is never
    /// reused.
    std::uint64_t code = 0;

    /// The name as the source has it, in quotes.
    std::shared_ptr<const std::string> title{};
    /// Null if the kernel is borrowed.
    std::shared_ptr<CodeInfo> library{};
    /// The mutable variables that the kernel's code uses.
    std::vector<MemoryRange> variables{};
    /// The code could be read, so `variables` is complete.
    bool surveyed = false;
    /// The code is known to use a `__constant__` or `const` variable.
    bool reads_constants = false;
    /// The code that runs is known to have no `griddepcontrol.wait`.
    bool never_waits = false;
    /// The code that runs has been through `with_early_start`.
    bool starts_early = false;
    /// The kernel has a `__cluster_dims__`.
    bool has_own_cluster = false;

    /// Null if the parameters are unknown.
    [[nodiscard]] inline const Parameter* parameter(std::size_t index) const noexcept {
      return parameters.empty() ? nullptr : &parameters[index];
    }
  };

  Kernel(Kind kind, Handle&& origin, Device& device, Description description);

  [[nodiscard]] inline Device& device() const noexcept { return device_; }
  [[nodiscard]] inline const Description& description() const noexcept { return description_; }
  void* native() override;

  // `learn` and `assume` may be called only before the first handle is given out.

  /// Looks up the kernel's parameter types, its variables and whether it waits.
  void learn(std::shared_ptr<CodeInfo> library);
  /// Sets the inferred signature, unless its parameters' sizes differ from the kernel's.
  void assume(Signature inferred);

  /// Opts the kernel in to the dynamic shared memory or the cluster that `options` ask for. Called
  /// before each launch that asks for either.
  virtual void permit(const LaunchOptions& options) = 0;
  [[nodiscard]] virtual KernelAttributes attributes() = 0;
  [[nodiscard]] virtual int blocks_per_multiprocessor(int block_threads,
                                                      std::size_t shared_bytes) = 0;
  [[nodiscard]] virtual LaunchOptions full_occupancy(std::size_t shared_bytes) = 0;
  /// Finds a variable of the kernel's code by its symbol. Empty if there is none.
  [[nodiscard]] virtual MemoryRange find_variable(const std::string& symbol) = 0;

 private:
  Device& device_;
  Description description_;
};

class Library : public Owner {
 public:
  virtual Ref<Kernel> kernel(const std::string& name) = 0;
  virtual std::vector<std::string> kernel_names() = 0;
  /// A buffer whose owner is this library.
  virtual Buffer global(const std::string& name) = 0;
  [[nodiscard]] inline const std::shared_ptr<CodeInfo>& info() const noexcept { return info_; }

 protected:
  Library(Kind kind, Handle&& origin, std::vector<KernelSurvey> surveys);

 private:
  const std::shared_ptr<CodeInfo> info_;
};

[[nodiscard]] inline Start start_of(const Launch& launch) noexcept {
  if (launch.kernel->description().starts_early) return Start::early;
  return launch.options->programmatic ? Start::programmatic : Start::ordinary;
}

/// Whether a launch or a captured call may use memory that its accesses do not lead to.
[[nodiscard]] bool has_hidden_accesses(const Command& command) noexcept;

/// The access that a buffer or a tensor makes as argument `index`. `parameter` may be null.
[[nodiscard]] inline Access access_of(const Argument& argument, std::size_t index,
                                      const Parameter* parameter) noexcept {
  using detail::Mode;
  const bool is_stated = argument.mode != Mode::unknown;
  const bool inferred = !is_stated && !argument.memory.read_only && parameter != nullptr &&
                        parameter->form != Parameter::Form::value && !parameter->writes;
  const Mode mode =
      !is_stated && (inferred || argument.memory.read_only) ? Mode::reads : argument.mode;
  Access access{argument.owner,
                argument.layout != nullptr
                    ? detail::extent_at(argument.address, *argument.layout, mode)
                    : detail::extent_at(static_cast<std::byte*>(argument.address) - argument.offset,
                                        argument.span_bytes, mode),
                argument.layout};
  access.extent.argument = static_cast<std::int16_t>(index);
  access.extent.inferred = inferred;
  return access;
}

/// Calls `visit` with each access that argument `index` makes. `parameter` may be null.
template <class Visit>
void for_each_access(const Parameter* parameter, std::size_t index, const Argument& argument,
                     const Visit& visit) {
  if (argument.owner != nullptr) visit(access_of(argument, index, parameter));
  for (const Retained& inner : argument.retained) {
    detail::Extent extent = inner.extent;
    if (argument.mode != detail::Mode::unknown && extent.mode != detail::Mode::none)
      extent.mode = argument.mode;
    extent.argument = static_cast<std::int16_t>(index);
    visit(Access{inner.handle.owner(), extent, inner.layout.get()});
  }
}

}  // namespace tenure::backend

export namespace tenure::detail {

// Converting and checking an argument whose type differs from its parameter's.

/// Room for any number, which is in the first bytes.
using Number = std::array<std::byte, 16>;

/// Converts a number from one dtype to another. An integer result must be exact, and a
/// floating-point result is rounded. Empty if the value does not fit, if a floating-point number
/// would become an integer, or if either type is not a plain number.
[[nodiscard]] std::optional<Number> convert(std::span<const std::byte> value, DType from,
                                            DType to) noexcept;

/// Returns the dtype as which a value is passed for a parameter of dtype `wanted`. `_Float16` has
/// no dtype, so that it can stand for any 16 bits, but for a floating-point parameter it is a
/// `float16`.
[[nodiscard]] DType dtype_for(DType dtype, Sort sort, DType wanted) noexcept;

/// Converts a number into `room`, and points `argument` there, if `parameter` has another type that
/// the number fits.
void convert_argument(const Parameter& parameter, backend::Argument& argument,
                      Number& room) noexcept;

// Both overloads describe what is wrong with an argument's type, after any conversion. The result
// is empty if the argument is right.
[[nodiscard]] std::string mistake_in(const Parameter& parameter, std::size_t index,
                                     const backend::Argument& argument);
[[nodiscard]] std::string mistake_in(const backend::Kernel& kernel, std::size_t index,
                                     const backend::Argument& argument);

/// Sets a kernel's `parameters` and `misstated` from its stated and inferred signatures.
void merge_signatures(backend::Kernel::Description& kernel);

}  // namespace tenure::detail
