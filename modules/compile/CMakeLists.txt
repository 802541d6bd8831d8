tenure_module(
  INTERFACE compile.cppm backend.cppm cache.cppm code.cppm options.cppm source.cppm
  INTERNAL internal.cppm
  SOURCES cache.cpp code.cpp compile.cpp declarations.cpp files.cpp forks.cpp inference.cpp options.cpp
          probe.cpp source.cpp store.cpp)
target_link_libraries(tenure PRIVATE $<BUILD_LOCAL_INTERFACE:tenure_xxhash_headers>)
