/// Finding, loading and unloading plugins.
module;
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/paths.hpp"
#include "modules/support/symbols.hpp"
#include "modules/support/text.hpp"
module tenure.plugin;

namespace tenure {
namespace detail {
namespace {

[[noreturn]] void refuse_plugin(const std::filesystem::path& path, std::string_view cause) {
  throw PluginError(text("load plugin {}: {}", path.string(), cause));
}

const backend::Manifest& handshake(void* mapping, const std::filesystem::path& path) {
  const backend::Manifest* (*entry)() = nullptr;
  if (!support::find_symbol(mapping, "tenure_plugin", entry))
    refuse_plugin(path, "it is not a plugin: it has no tenure_plugin function");
  const backend::Manifest* manifest = entry();
  if (manifest == nullptr) refuse_plugin(path, "its tenure_plugin function returned null");
  if (manifest->abi != backend::abi_version) {
    refuse_plugin(path,
                  text("it was built for plugin ABI {}, and this Tenure has ABI {}; rebuild it",
                       manifest->abi, backend::abi_version));
  }
  if (manifest->name == nullptr || *manifest->name == '\0' || manifest->install == nullptr) {
    refuse_plugin(path, "its manifest lacks a name or an install function");
  }
  return *manifest;
}

/// The core library's folder. It is resolved at load, since the loader's own record may be relative
/// to a working directory that changes later.
const std::filesystem::path core_folder =
    support::folder_of_code(reinterpret_cast<const void*>(&handshake));

/// In order of precedence. Relative entries are included, to be reported rather than searched.
std::vector<std::filesystem::path> plugin_folders() {
  std::vector<std::filesystem::path> folders = support::path_list("TENURE_PLUGIN_PATH");
  folders.push_back(core_folder / "tenure");
  return folders;
}

}  // namespace

/// A mapped plugin file. Every owner that the plugin makes depends on this one, so the file is
/// unmapped last.
class Library final : public Owner {
 public:
  /// Maps the file and does the handshake. Throws `PluginError`.
  explicit Library(const std::filesystem::path& path)
      : Owner(detail::Kinds::kept_by_tenure("plugin")) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored))
      refuse_plugin(path, "there is no such file");
    // Bind lazily, so that a plugin built for another version gets as far as the ABI check.
    mapping_.reset(dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL));
    if (!mapping_) refuse_plugin(path, text("it cannot be loaded: {}", dlerror()));
    manifest_ = &handshake(mapping_.get(), path);
  }

  ~Library() override {
    for (const Kind kind : kinds_) detail::Kinds::unregister(kind);
  }

  [[nodiscard]] const backend::Manifest& manifest() const noexcept { return *manifest_; }
  void* native() override { return mapping_.get(); }

  Kind add_kind(std::string_view name, KindOptions options) {
    options.needs_origin = true;
    return kinds_.emplace_back(name, options);
  }

 private:
  std::unique_ptr<void, int (*)(void*)> mapping_{nullptr, dlclose};
  const backend::Manifest* manifest_ = nullptr;
  std::vector<Kind> kinds_;
};

}  // namespace detail

PluginError::~PluginError() = default;

backend::Service::Service(Registrar& registrar) : Owner(Kind("service"), registrar.plugin()) {}
backend::Service::~Service() = default;
std::string backend::Service::problem() { return {}; }

Handle backend::Registrar::plugin() const noexcept { return Handle::share(library_); }

Kind backend::Registrar::kind(std::string_view name, KindOptions options) {
  return library_.add_kind(name, options);
}

namespace detail {

namespace fs = std::filesystem;

/// The registry's hold on a service. It is never freed, so a lookup can cache its address and try
/// to share it with no lock.
class Offer final : public Owner {
 public:
  Offer(std::string offered_name, const Ref<backend::Service>& offered)
      : Owner(detail::Kinds::kept_by_tenure("offer"), Handle(offered)),
        name(std::move(offered_name)),
        service(offered.get()) {
    allow_weak_access();
    detail::expect_many_dependents(*this);
  }

  const std::string name;
  backend::Service* const service;
  std::atomic<bool> withdrawn{false};

 private:
  void destroy() noexcept override {}
};

class Registry {
 public:
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  std::string load(std::string_view name_or_path) {
    if (name_or_path.find('\0') != std::string_view::npos) {
      throw UsageError("load plugin: its name contains a NUL character");
    }
    const Locked locked(*this);
    if (name_or_path.find('/') != std::string_view::npos) return load_file(name_or_path);
    for (const fs::path& folder : plugin_folders()) {
      const fs::path path = folder / text("{}.so", name_or_path);
      std::error_code ignored;
      if (folder.is_absolute() && fs::exists(path, ignored)) return load_file(path);
    }
    throw PluginError(text("load plugin {0}: there is no {0}.so in {1}; give its path instead",
                           name_or_path, searched()));
  }

  void unload(std::string_view name) {
    const Locked locked(*this);
    discover();
    const auto plugin = std::ranges::find(loaded_, name, &Plugin::name);
    if (plugin == loaded_.end()) {
      throw UsageError(text(
          "unload plugin {}: no plugin of that name is loaded; plugins() lists the names", name));
    }
    for (const Ref<Offer>& offer : plugin->offers) offer->withdrawn.store(true);
    loaded_.erase(plugin);
  }

  Ref<Offer> find(std::string_view service) {
    const Locked locked(*this);
    if (Ref<Offer> offer = offered(service)) return offer;
    discover();
    if (Ref<Offer> offer = offered(service)) return offer;
    std::string message =
        text("no loaded plugin offers '{}'; load one, or install it in {}", service, searched());
    for (const PluginInfo& failure : failures_) message += "\n  " + failure.problem;
    throw Unavailable(message);
  }

  std::vector<PluginInfo> list() {
    std::vector<Plugin> loaded;
    std::vector<PluginInfo> list;
    {
      const Locked locked(*this);
      discover();
      loaded = loaded_;
      list = failures_;
    }
    for (const Plugin& plugin : loaded) {
      PluginInfo info{.name = plugin.name, .path = plugin.path.string()};
      for (const Ref<Offer>& offer : plugin.offers) {
        info.services.push_back(offer->name);
        if (info.problem.empty()) info.problem = offer->service->problem();
      }
      list.push_back(std::move(info));
    }
    std::ranges::stable_sort(list, {}, &PluginInfo::name);
    return list;
  }

 private:
  struct Plugin {
    std::string name;
    fs::path path;
    Ref<Library> library;
    std::vector<Ref<Offer>> offers;
  };

  /// Holds the registry's lock, which is recursive because a plugin may look up another plugin's
  /// service while it installs.
  struct Locked {
    explicit Locked(Registry& registry) : lock(registry.mutex_) {}
    DeferralScope deferral;
    std::scoped_lock<std::recursive_mutex> lock;
  };

  static std::string searched() {
    std::string list;
    for (const fs::path& folder : plugin_folders()) {
      if (folder.is_absolute()) list += (list.empty() ? "" : ", ") + folder.string();
    }
    return list;
  }

  [[nodiscard]] Ref<Offer> offered(std::string_view service) const {
    for (const Plugin& plugin : loaded_) {
      for (const Ref<Offer>& offer : plugin.offers) {
        if (offer->name == service) return offer;
      }
    }
    return {};
  }

  std::string load_file(const fs::path& given) {
    std::error_code error;
    fs::path path = fs::weakly_canonical(given, error);
    if (error) refuse_plugin(given, error.message());
    const auto same_file = std::ranges::find(loaded_, path, &Plugin::path);
    if (same_file != loaded_.end()) return same_file->name;

    Ref<Library> library = make_owner<Library>(path);
    std::string name = library->manifest().name;
    library.set_label(name);
    const auto same_name = std::ranges::find(loaded_, name, &Plugin::name);
    if (same_name != loaded_.end()) {
      refuse_plugin(path, text("a plugin named '{}' is already loaded, from {}", name,
                               same_name->path.string()));
    }
    std::vector<Ref<Offer>> offers = install(*library, path);
    loaded_.push_back({name, std::move(path), std::move(library), std::move(offers)});
    return name;
  }

  std::vector<Ref<Offer>> install(Library& library, const fs::path& path) {
    backend::Registrar registrar(library);
    std::string failure;
    try {
      library.manifest().install(registrar);
    } catch (const std::exception& error) {
      failure = text("it failed while registering: {}", error.what());
    } catch (...) {
      failure = "it failed while registering, with an unknown exception";
    }
    // Throw outside the handlers: the plugin's own exception must be destroyed before its code is
    // unmapped.
    if (!failure.empty()) refuse_plugin(path, failure);
    for (const auto& [name, service] : registrar.services_) {
      if (offered(name)) refuse_plugin(path, text("another plugin already offers '{}'", name));
    }
    std::vector<Ref<Offer>> offers;
    for (const auto& [name, service] : registrar.services_) {
      service.set_label(name);
      offers.push_back(make_owner<Offer>(name, service));
      every_offer_.push_back(offers.back().get());
    }
    return offers;
  }

  void discover() {
    if (std::exchange(discovered_, true)) return;
    for (const fs::path& folder : plugin_folders()) {
      if (!folder.is_absolute()) {
        failures_.push_back(
            {.path = folder.string(),
             .problem = text("TENURE_PLUGIN_PATH entry '{}' is not searched; make it absolute",
                             folder.string())});
        continue;
      }
      std::vector<fs::path> files;
      std::error_code ignored;
      for (const auto& entry : fs::directory_iterator(folder, ignored)) {
        if (entry.path().extension() == ".so") files.push_back(entry.path());
      }
      std::ranges::sort(files);
      for (const fs::path& file : files) {
        try {
          load_file(file);
        } catch (const PluginError& error) {
          failures_.push_back(
              {.name = file.stem().string(), .path = file.string(), .problem = error.what()});
        }
      }
    }
  }

  std::recursive_mutex mutex_;
  bool discovered_ = false;
  std::vector<Plugin> loaded_;
  std::vector<PluginInfo> failures_;
  std::vector<const Offer*> every_offer_;  // Keeps them reachable for leak checkers.
};

}  // namespace detail

Handle backend::ServiceLookup::acquire(Service*& service) {
  auto* offer = static_cast<detail::Offer*>(cached_.load());
  if (offer != nullptr && !offer->withdrawn.load()) {
    service = offer->service;
    if (Handle pin = Handle::try_share(*offer)) return pin;
  }
  return look_up(service);
}

Handle backend::ServiceLookup::look_up(Service*& service) {
  Ref<detail::Offer> found = detail::Registry::instance().find(name_);
  cached_.store(found.get());
  service = found->service;
  return found;
}

std::vector<PluginInfo> plugins() { return detail::Registry::instance().list(); }

std::string load_plugin(std::string_view name_or_path) {
  return detail::Registry::instance().load(name_or_path);
}

void unload_plugin(std::string_view name) { detail::Registry::instance().unload(name); }

}  // namespace tenure
