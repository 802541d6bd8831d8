file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tenure_builtin_plugin(graph SOURCES ${sources} LIBRARIES tenure_cuda_driver tenure_xxhash_headers)
target_sources(tenure_plugin_graph PRIVATE FILE_SET CXX_MODULES FILES calls.cppm graph.cppm run.cppm step.cppm)
tenure_optimise_whole(tenure_plugin_graph)
