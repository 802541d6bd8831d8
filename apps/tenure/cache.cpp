#include <cstdio>
#include <string>
#include <string_view>

#include "apps/tenure/commands.hpp"
#include "modules/support/text.hpp"

import tenure;

int cli::cache(Words words) {
  const std::string_view action = words.size() == 1 ? words[0] : "";
  if (action != "info" && action != "clear") throw BadUsage("cache takes info or clear");
  const tenure::CacheOptions options = tenure::cache_options();
  const tenure::CacheStatistics found = tenure::cache_statistics();
  if (action == "clear") {
    tenure::clear_cache();
    std::puts(
        text("removed {} entries, {} bytes, from {}", found.entries, found.bytes, options.folder)
            .c_str());
    return 0;
  }
  const std::string state = !options.enabled        ? "off, by TENURE_CACHE"
                            : found.problem.empty() ? "on"
                                                    : "unusable: " + found.problem;
  std::puts(text("state    {}\nfolder   {}\nentries  {}\nbytes    {} of {}", state, options.folder,
                 found.entries, found.bytes, options.disk_bytes)
                .c_str());
  return 0;
}
