tenure_module(
  INTERFACE compile.cppm backend.cppm cache.cppm code.cppm
  INTERNAL internal.cppm
  SOURCES cache.cpp code.cpp compile.cpp files.cpp inference.cpp log.cpp source.cpp)
target_link_libraries(tenure PRIVATE $<BUILD_LOCAL_INTERFACE:tenure_xxhash_headers>)
