module;
#include <string>
#include <utility>
module tenure.device;

namespace tenure::backend {

Kernel::Kernel(Kind kind, Handle&& origin, Device& device, Description description)
    : Owner(kind, std::move(origin)), device_(device), description_(std::move(description)) {}
void* Kernel::native() { return description_.function; }

}  // namespace tenure::backend
