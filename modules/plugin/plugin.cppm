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

/// A description of one plugin, as `plugins` lists it.
struct PluginInfo {
  /// The name in the plugin's manifest. If loading failed, the file's name without `.so`.
  std::string name{};
  /// The path of the plugin's file.
  std::string path{};
  /// The names of the services that the plugin offers.
  std::vector<std::string> services{};
  /// Why the plugin is unusable, and the fix. Empty if the plugin is usable.
  std::string problem{};
};

/// Lists every plugin that is loaded, or was found and failed to load, sorted by name.
///
/// ```cpp
/// for (const tenure::PluginInfo& plugin : tenure::plugins()) {
///   if (!plugin.problem.empty()) std::puts(plugin.problem.c_str());
/// }
/// ```
///
/// Tenure loads plugins at first need. They are the `.so` files in the absolute folders of
/// `TENURE_PLUGIN_PATH`, and then in `tenure/` beside the core library. The working directory is
/// never searched. If two plugins have the same name, the first is used.
///
/// This call asks each plugin whether it can work, which opens the libraries that the plugin needs.
/// Throws what a service's `backend::Service::problem` throws.
[[nodiscard]] std::vector<PluginInfo> plugins();

/// Loads a plugin, and returns the name in its manifest. Loading the same file again does nothing.
///
/// An argument with a slash is a path. Any other is a file name without `.so`, which is looked up
/// in the folders that `plugins` describes.
///
/// @throws PluginError if the file is missing, is not a plugin, was built for another ABI version
/// or fails to install, or if a loaded plugin has the same name or offers one of the same services.
/// @throws UsageError if the argument contains a NUL character.
std::string load_plugin(std::string_view name_or_path);

/// Withdraws a plugin's services at once.
///
/// Objects that the plugin has made go on working. Its code stays mapped until the last of them has
/// been released.
///
/// @throws UsageError if no plugin of that name is loaded.
void unload_plugin(std::string_view name);

}  // namespace tenure

namespace tenure {

namespace detail {
class Library;
class Registry;
}  // namespace detail

/// What authors of plugins, back ends and allocators use. Applications need none of it.
export namespace backend {

/// The version of the interface between Tenure and its plugins. It changes whenever a class that
/// plugins derive from or call changes.
///
/// A plugin built for another version is refused before any of its C++ is called, and must be built
/// again.
inline constexpr std::uint32_t abi_version = 6;

class Registrar;

/// A plugin's name and its `install` function, which the plugin's entry point returns.
///
/// A plugin is a shared object that offers services by name. It exports one function,
/// `tenure_plugin`, and is built with the CMake function `tenure_add_plugin`. Its source needs
/// `import tenure.plugin` as well as `import tenure`.
///
/// ```cpp
/// // At namespace scope.
/// class Greeter final : public tenure::backend::Service {
///  public:
///   explicit Greeter(tenure::backend::Registrar& registrar) : Service(registrar) {}
/// };
///
/// extern "C" const tenure::backend::Manifest* tenure_plugin() {
///   static constexpr tenure::backend::Manifest manifest{
///       .name = "greeter", .install = [](tenure::backend::Registrar& registrar) {
///         registrar.provide<Greeter>("greeter");
///       }};
///   return &manifest;
/// }
/// ```
///
/// A plugin can be unloaded, so nothing may outlive its code:
///
/// - Give every owner an origin that leads to the plugin. See `Service` and `Registrar::plugin`.
/// - Throw only Tenure's exception types or the standard ones, never a type of your own.
/// - In a destructor, end any thread that you started, and withdraw any callback that you gave to
///   another library.
struct Manifest {
  /// The ABI version that the plugin was built for. Leave the default. This field comes first in
  /// every version of the struct.
  std::uint32_t abi = abi_version;
  /// The plugin's name, which must not be empty and must differ from those of the loaded plugins.
  const char* name = nullptr;
  /// Registers the plugin's kinds and services. If it throws, nothing stays registered.
  void (*install)(Registrar& registrar) = nullptr;
};

/// The base class of an interface that a plugin offers under a name. A service keeps its plugin's
/// code mapped.
///
/// Declare the interface in a header that the plugin and its users share, and implement it in the
/// plugin. Make the service the origin of each owner that it hands out.
///
/// ```cpp
/// class Scratch : public tenure::backend::Service {  // In the shared header.
///  public:
///   virtual tenure::Handle take(std::size_t bytes) = 0;
///
///  protected:
///   using Service::Service;
/// };
///
/// class Blocks final : public Scratch {  // In the plugin.
///  public:
///   explicit Blocks(tenure::backend::Registrar& registrar)
///       : Scratch(registrar), kind_(registrar.kind("scratch.block")) {}
///   tenure::Handle take(std::size_t bytes) override {
///     return tenure::own(std::vector<std::byte>(bytes),
///                        {.kind = kind_, .keeps_alive = tenure::Handle::share(*this)});
///   }
///
///  private:
///   tenure::Kind kind_;
/// };
///
/// tenure::Handle block = tenure::backend::ServiceLookup("scratch").get<Scratch>()->take(4096);
/// ```
class Service : public Owner {
 public:
  /// Returns why the service cannot work on this machine, and the fix, or an empty string if it can
  /// work. `plugins` and the command `tenure plugins` show the result.
  ///
  /// The default returns an empty string. Throws nothing.
  [[nodiscard]] virtual std::string problem();

 protected:
  /// Makes a service of the plugin that `registrar` is installing. Throws nothing.
  explicit Service(Registrar& registrar);
  ~Service() override;
};

/// Registers a plugin's kinds and services. It is passed to `Manifest::install`, and is valid only
/// during that call.
class Registrar {
 public:
  Registrar(const Registrar&) = delete;
  Registrar& operator=(const Registrar&) = delete;

  /// Registers a kind for owners that run the plugin's code. Such owners always need an origin, so
  /// `KindOptions::needs_origin` is set.
  ///
  /// @throws UsageError if the name is empty.
  Kind kind(std::string_view name, KindOptions options = {});

  /// Returns a handle to the plugin itself. Use it as the origin of the owners that a service
  /// keeps.
  ///
  /// If their origin were the service, they and the service would hold each other, and neither
  /// could be released.
  [[nodiscard]] Handle plugin() const noexcept;

  /// Constructs a service as `T(*this, arguments...)`, and offers it under `name`.
  ///
  /// Throws what the constructor of `T` throws.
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

/// A service that is in use, as `ServiceLookup::get` returns it. The service stays alive as long as
/// the lease does, even if its plugin is unloaded.
template <class Interface>
struct Lease {
  /// Keeps the service alive. It can be moved into an owner as that owner's origin.
  Handle pin;
  /// The service.
  Interface* service = nullptr;

  /// Accesses a member of the service.
  Interface* operator->() const noexcept { return service; }
};

/// Finds a service by name, and loads the installed plugins at first need. See `Service` for an
/// example.
///
/// Where speed matters, keep the lookup in a static variable. `get` then costs one atomic
/// operation, and the lookup still does not keep the plugin loaded.
class ServiceLookup {
 public:
  /// Makes a lookup for the service called `name`. The string must outlive the lookup.
  constexpr explicit ServiceLookup(std::string_view name) noexcept : name_(name) {}

  /// Returns the service, which must be an `Interface`. The type is not checked.
  ///
  /// @throws Unavailable if no plugin offers the service. The message lists the folders that were
  /// searched.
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
