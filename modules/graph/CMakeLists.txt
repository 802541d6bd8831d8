tenure_module(
  INTERFACE graph.cppm backend.cppm builder.cppm capture.cppm change.cppm executable.cppm
  SOURCES builder.cpp capture.cpp change.cpp dot.cpp executable.cpp node.cpp)
