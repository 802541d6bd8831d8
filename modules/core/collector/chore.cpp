#include "modules/core/collector/chore.hpp"

std::atomic<void (*)()> tenure::detail::chore_of_synchronize{nullptr};
