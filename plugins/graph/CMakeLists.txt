tenure_builtin_plugin(graph
  SOURCES capture.cpp content.cpp executable.cpp instance.cpp params.cpp patch_limits.cpp
          plugin.cpp scope.cpp store.cpp temporaries.cpp
  LIBRARIES tenure_cuda_driver)
target_sources(tenure_plugin_graph PRIVATE FILE_SET CXX_MODULES FILES content.cppm graph.cppm
               instance.cppm patch_limits.cppm temporaries.cppm)
tenure_optimise_whole(tenure_plugin_graph)
