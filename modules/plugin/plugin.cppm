/// Plugins: finding, loading and unloading them, and the services through which they are used.
module;
#include <atomic>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
export module tenure.plugin;

export import tenure.core;

export namespace tenure {

/// A plugin could not be loaded. The message names its path and the cause.
class PluginError : public Error {
 public:
  using Error::Error;
  ~PluginError() override;
};

struct PluginInfo {
  std::string name{};
  std::string path{};
  std::vector<std::string> services{};
  /// Why the plugin is unusable, and the fix. Empty if the plugin is usable.
  std::string problem{};
};

/// Every plugin that is loaded, or was found and failed to load. Each is asked whether it can work,
/// which opens the libraries that it needs.
///
/// Plugins are the `.so` files in the absolute folders of `TENURE_PLUGIN_PATH`, then in `tenure/`
/// beside the core library. The first of a name wins.
[[nodiscard]] std::vector<PluginInfo> plugins();

/// Loads a plugin by path, if there is a slash, or else by file name, without `.so`, from the
/// folders above. Returns its name. Loading the same file again does nothing.
std::string load_plugin(std::string_view name_or_path);

/// Withdraws a plugin's services. Its code stays mapped until the last object it made has gone.
/// Throws `UsageError` if none of that name is loaded.
void unload_plugin(std::string_view name);

}  // namespace tenure

namespace tenure {

namespace detail {
class Library;
class Registry;
}  // namespace detail

/// What authors of plugins, back ends and allocators use. Applications need none of it.
export namespace backend {

/// Changes whenever a class that plugins derive from or call does. A plugin built against another
/// version is refused before any of its C++ runs.
inline constexpr std::uint32_t abi_version = 6;

class Registrar;

/// What a plugin's one entry point returns: `extern "C" const Manifest* tenure_plugin()`.
struct Manifest {
  std::uint32_t abi = abi_version;  // First, in every version.
  const char* name = nullptr;
  /// Registers the plugin's kinds and services. If it throws, none stays registered.
  void (*install)(Registrar& registrar) = nullptr;
};

/// Something that a plugin offers under a name. It keeps the plugin's code mapped.
class Service : public Owner {
 public:
  /// Why the service cannot work on this machine, and the fix. Empty if the service can work.
  [[nodiscard]] virtual std::string problem();

 protected:
  explicit Service(Registrar& registrar);
  ~Service() override;
};

/// Given to `Manifest::install`.
class Registrar {
 public:
  Registrar(const Registrar&) = delete;
  Registrar& operator=(const Registrar&) = delete;

  /// A kind whose owners run the plugin's code, and so always need an origin.
  Kind kind(std::string_view name, KindOptions options = {});

  /// The plugin itself: the origin for what a service keeps, which must not depend on the service.
  [[nodiscard]] Handle plugin() const noexcept;

  /// Offers a `T`, constructed from this registrar and `arguments`.
  template <std::derived_from<Service> T, class... Arguments>
  void provide(std::string name, Arguments&&... arguments) {
    services_.emplace_back(std::move(name),
                           make_owner<T>(*this, std::forward<Arguments>(arguments)...));
  }

 private:
  friend class detail::Registry;

  explicit Registrar(detail::Library& library) noexcept : library_(library) {}

  detail::Library& library_;
  std::vector<std::pair<std::string, Ref<Service>>> services_;
};

/// A service in use. `pin` keeps it alive, and can be moved into an owner as its origin.
template <class Interface>
struct Lease {
  Handle pin;
  Interface* service = nullptr;

  Interface* operator->() const noexcept { return service; }
};

/// Finds a service by name, loading the installed plugins at first need. Keep one as a static where
/// speed matters: it then costs one atomic operation, and still holds nothing.
class ServiceLookup {
 public:
  /// `name` must outlive the lookup.
  constexpr explicit ServiceLookup(std::string_view name) noexcept : name_(name) {}

  /// Throws `Unavailable`, saying where it looked, if no plugin offers it. The name is the contract
  /// that the service is an `Interface`.
  template <std::derived_from<Service> Interface>
  Lease<Interface> get() {
    Service* service = nullptr;
    Handle pin = acquire(service);
    return {.pin = std::move(pin), .service = static_cast<Interface*>(service)};
  }

 private:
  Handle acquire(Service*& service);
  Handle look_up(Service*& service);

  std::string_view name_;
  std::atomic<Owner*> cached_{nullptr};
};

}  // namespace backend
}  // namespace tenure
