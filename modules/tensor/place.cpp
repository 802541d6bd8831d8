module;
#include <string>

#include "support/text.hpp"
module tenure.tensor;

std::string tenure::to_string(Place place) {
  switch (place.space) {
    case Space::pinned:
      return "pinned";
    case Space::cuda:
      return text("cuda:{}", place.ordinal);
    case Space::managed:
      return text("managed:{}", place.ordinal);
    case Space::host:
      break;
  }
  return "host";
}
