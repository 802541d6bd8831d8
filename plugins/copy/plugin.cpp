/// Strided copies and fills on a GPU, as launches of built-in kernels.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plugins/copy/plan.hpp"

import tenure.device;

namespace tenure::copying {
namespace {

struct Image {
  /// Zero for the PTX image, which comes first.
  int architecture;
  std::string_view bytes;
};

constexpr Image images[] = {
#include "images.inc"
};

/// Loads the PTX, which suits every GPU. If that fails, as when the driver's compiler has been
/// turned off, loads the device's cubin.
Library load_kernels(const Device& device) {
  const auto load = [&](const Image& image) {
    Library library = device.load(std::as_bytes(std::span(image.bytes)));
    (void)library.kernel("copy_units");  // The driver may put off compiling until here.
    return library;
  };
  try {
    return load(images[0]);
  } catch (const DeviceError&) {
    for (const Image& image : images) {
      if (image.architecture / 10 == device.properties().architecture / 10) return load(image);
    }
    throw;
  }
}

constexpr long long largest_grid = 0x7fffffff;

static_assert(sizeof(Plan::value) == backend::StridedCopy::largest_value && most_axes == max_rank);

Plan plan_of(const backend::StridedCopy& copy) {
  Plan plan{.to = copy.to,
            .from = copy.from,
            .units = 1,
            .unit_bits = copy.unit_bits,
            .rank = 0,
            .value = {},
            .axes = {}};
  if (!copy.value.empty()) std::memcpy(plan.value, copy.value.data(), copy.value.size());
  for (const backend::StridedCopy::Axis& axis : copy.axes) {
    plan.axes[plan.rank++] = {axis.extent, axis.to, axis.from};
    plan.units *= axis.extent;
  }
  return plan;
}

/// Prepares the plan for `copy_tiles`, by making the source's shortest stride the second axis, and
/// returns the number of tiles. Returns zero if both views have their shortest stride on the same
/// axis, or if the tiles would be mostly empty.
long long arrange_in_tiles(Plan& plan) {
  if (plan.from == nullptr || plan.unit_bits == 1) return 0;
  Plan::Axis* shortest = plan.axes;
  for (Plan::Axis& axis : std::span(plan.axes, plan.rank)) {
    if (axis.from != 0 && std::abs(axis.from) < std::abs(shortest->from)) shortest = &axis;
  }
  const long long side = plan.unit_bits <= 32 ? tile_side<4> : tile_side<8>;
  const long long a = plan.axes[0].extent;
  const long long b = shortest->extent;
  const long long tiles = (a + side - 1) / side * ((b + side - 1) / side);
  if (shortest == plan.axes || 8 * std::min(a, side) * std::min(b, side) < side * side ||
      plan.units / a / b * tiles > largest_grid) {
    return 0;
  }
  std::swap(plan.axes[1], *shortest);
  return plan.units / a / b * tiles;
}

class Copier final : public backend::Copier {
 public:
  explicit Copier(backend::Registrar& registrar)
      : backend::Copier(registrar), lease_kind_(registrar.kind("copy.kernels")) {}

  Handle prepare(backend::Device& device) override {
    kernels_on(device);
    return own(&device, [this](const backend::Device* gone) { unload(gone); },
               {.kind = lease_kind_, .keeps_alive = Handle::share(*this)});
  }

  void submit(backend::Sink& sink, const backend::StridedCopy& copy) override {
    constexpr long long per_block = block_threads * units_at_once;
    const Kernels kernels = kernels_on(sink.device());
    Plan plan = plan_of(copy);
    const long long tiles = arrange_in_tiles(plan);
    const long long blocks =
        std::clamp((plan.units + per_block - 1) / per_block, 1LL, largest_grid);
    const backend::Argument argument{.value = &plan,
                                     .size = sizeof plan,
                                     .form = Parameter::Form::value,
                                     .retained = copy.retained};
    backend::launch(sink, tiles != 0 ? kernels.tiles : kernels.units,
                    {.grid = tiles != 0 ? tiles : blocks, .block = block_threads}, {&argument, 1});
  }

 private:
  struct Kernels {
    const backend::Device* device;
    Kernel units;
    Kernel tiles;
  };

  Kernels kernels_on(backend::Device& device) {
    const DeferralScope deferral;
    const std::scoped_lock loading(loading_);
    const auto found = std::ranges::find(loaded_, &device, &Kernels::device);
    if (found != loaded_.end()) return *found;
    const Library library = load_kernels(backend::Handles::wrap(device));
    const Kernels kernels{&device, library.kernel("copy_units"), library.kernel("copy_tiles")};
    const std::scoped_lock lock(mutex_);
    return loaded_.emplace_back(kernels);
  }

  /// This runs inside a release, which defers other releases. So the kernels are released only
  /// after the locks have been unlocked.
  void unload(const backend::Device* device) {
    const std::scoped_lock lock(loading_, mutex_);
    std::erase_if(loaded_, [&](const Kernels& kernels) { return kernels.device == device; });
  }

  void for_each_owner(const Visitor& visit) const override {
    const std::scoped_lock lock(mutex_);
    for (const Kernels& kernels : loaded_) {
      visit(*kernels.units.owner());
      visit(*kernels.tiles.owner());
    }
  }

  Kind lease_kind_;
  detail::Mutex<detail::Lock::kernel_loading> loading_;
  mutable detail::Mutex<detail::Lock::members> mutex_;
  std::vector<Kernels> loaded_;
};

}  // namespace
}  // namespace tenure::copying

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "copy", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::copying::Copier>("copier.cuda");
      }};
  return &manifest;
}
