/// Which versions of the driver and the compilers work together.
#pragma once

#include <string>
#include <vector>

#include "modules/support/text.hpp"

namespace cli {

/// Each version is a number such as 13000 for CUDA 13.0, or zero if that component is missing.
struct Versions {
  int driver = 0;
  int nvrtc = 0;
  int nvjitlink = 0;
};

struct Mismatch {
  /// True if the default settings fail. False if only another choice fails, such as PTX output.
  bool serious;
  std::string what;
  std::string fix;
};

inline std::string dotted(int version) {
  return text("{}.{}", version / 1000, version % 1000 / 10);
}

inline std::string reason_for_toolkit(Versions have) {
  const bool old_driver = have.driver / 1000 == 12;
  const char* reason =
      have.nvrtc >= 13000
          ? (old_driver ? "no toolkit of CUDA 12 was found" : "it is the first that was found")
      : old_driver ? "the driver cannot load the code of CUDA 13"
                   : "the extra cu12 is installed, or no toolkit of CUDA 13 was found";
  return text("CUDA {}, because {}; CUDA_HOME can name another toolkit", dotted(have.nvrtc),
              reason);
}

inline std::vector<Mismatch> mismatches(Versions have) {
  std::vector<Mismatch> found;
  const auto against_driver = [&](const char* name, int version) {
    if (have.driver == 0 || version <= have.driver) return;
    const bool serious = version / 1000 > have.driver / 1000;
    found.push_back({.serious = serious,
                     .what = text("{} {} is newer than the driver's CUDA {}, which cannot load {}",
                                  name, dotted(version), dotted(have.driver),
                                  serious ? "its code" : "its PTX; cubins, the default, work"),
                     .fix = text("update the driver to CUDA {}, or install {} {}", dotted(version),
                                 name, dotted(have.driver))});
  };
  against_driver("nvrtc", have.nvrtc);
  against_driver("nvjitlink", have.nvjitlink);
  if (have.nvjitlink != 0 && have.nvjitlink < have.nvrtc) {
    found.push_back({.serious = true,
                     .what = text("nvjitlink {} cannot link the code of nvrtc {}",
                                  dotted(have.nvjitlink), dotted(have.nvrtc)),
                     .fix = text("install nvjitlink {}", dotted(have.nvrtc))});
  }
  return found;
}

}  // namespace cli
