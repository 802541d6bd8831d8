tenure_module(
  INTERFACE graph.cppm backend.cppm builder.cppm capture.cppm executable.cppm
  SOURCES builder.cpp capture.cpp dot.cpp executable.cpp node.cpp)
