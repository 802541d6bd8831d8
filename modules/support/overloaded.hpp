#pragma once

namespace tenure::support {

/// Combines lambdas into one visitor for `std::visit`.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

}  // namespace tenure::support
